"""Times exported models, and prints Markdown tables.

Requests go through a TensorFlow session, as in the server, but without its network and batching layers.

    python benchmarks/latency.py --data dev-v1.1.json serving/tiny/1 serving/base/1

times the serving_default of those versions, from strings to answers.

    python benchmarks/latency.py [--data dev-v1.1.json]

exports --models, races them against ONNX Runtime on the same token ids, and writes results/latency.json. With --data
it also times those exports on strings. It needs the extras peers and int8.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

import commands
import numpy as np
import serving_race

from tfbert.commands.process import prepare_for_tensorflow
from tfbert.items.questions import Question, read_questions


def measure(folder: Path, questions: list[Question], batch_sizes: list[int], seconds: float) -> Iterator[str]:
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2

    from tfbert.serving.replay import Server

    server, described = Server(folder), json.loads((folder / "assets.extra/tfbert.json").read_text())
    columns = {"text": [found.question + " [MASK]" * (described["task"] == "fill-mask") for found in questions]}
    if described["task"] == "qa" or described.get("pair"):
        first, second = ("question", "context") if described["task"] == "qa" else ("text", "text_pair")
        columns = {first: columns["text"], second: [found.context for found in questions]}
    yield f"{folder.parent.name} ({described['task']})"
    for size in batch_sizes:
        times: list[float] = []
        for start in itertools.cycle(range(0, len(questions) - size, size)):
            inputs = {name: tf.make_tensor_proto(texts[start : start + size]) for name, texts in columns.items()}
            began = time.perf_counter()
            server.predict(predict_pb2.PredictRequest(inputs=inputs))
            times.append(time.perf_counter() - began)
            if len(times) > 5 and sum(times[1:]) > seconds:  # The first request warms up.
                break
        median, slow = np.percentile(times[1:], [50, 95]) * 1000
        yield f"{median:,.1f} ({slow:,.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("versions", nargs="*", type=Path, help="Folders that hold a saved_model.pb.")
    parser.add_argument("--data", type=Path, help="SQuAD's JSON. A single text is a question.")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--seconds", type=float, default=4, help="For each cell, but at least five requests.")
    parser.add_argument("--models", nargs="+", default=serving_race.MODELS, help="To race.")
    parser.add_argument("--turns", type=int, default=10, help="For each contender and size.")
    parser.add_argument("--work", type=Path, default=commands.WORK / "latency", help="Keeps the exported models.")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/latency.json")
    arguments = parser.parse_args()
    if arguments.versions and not arguments.data:
        parser.error("To time versions, give --data.")
    prepare_for_tensorflow()
    if not arguments.versions:
        exports = {model: serving_race.exported(model, arguments.work) for model in arguments.models}
        results = {model: serving_race.race(*folders, arguments.turns) for model, folders in exports.items()}
        commands.update_json(arguments.output, {"machine": serving_race.machine(), **results})
        print(*serving_race.table(results), "", sep="\n")
        arguments.versions = [ours for ours, _ in exports.values()]
    if arguments.data:
        time_strings(arguments)


def time_strings(arguments: argparse.Namespace) -> None:
    questions = list(read_questions([arguments.data]))
    questions = [questions[index] for index in np.random.default_rng(0).permutation(len(questions))]
    print("| Model |", " | ".join(f"Batch of {size}" for size in arguments.batch_sizes), "|")
    print("|---" * (1 + len(arguments.batch_sizes)) + "|")
    for folder in arguments.versions:
        print("|", " | ".join(measure(folder, questions, arguments.batch_sizes, arguments.seconds)), "|", flush=True)


if __name__ == "__main__":
    main()
