"""A large corpus: what preparing costs, what each of four ranks reads, starting and resuming, and a store in a bucket.

    python benchmarks/corpus.py --corpus wikipedia/ --parts one_core size --gigabytes 1 10

`size` needs twice its gigabytes of disk. `four_ranks` and `bucket` need SeaweedFS's `weed` on the PATH. Times are given
in seconds of CPU too, as those hold on a busy machine.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import commands
import numpy as np
import safetensors.numpy
from turns import Contender, exit_on_sigterm

from tfbert import files
from tfbert.data import Cursor
from tfbert.run_folder import checkpoint_folders
from tfbert.storage.paths import find_files
from tfbert.training.checkpoints import Position

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.storage.server import BUCKET, Proxy, client_of, environment_for, s3_server

RESULTS = Path(__file__).parent / "results/corpus.json"
ONE_CORE = commands.CORES[-1:]
VOCABULARIES = {"WordPiece": commands.VOCABULARY_OF, "BPE": "answerdotai/ModernBERT-base"}
# A CPU would take half an hour over one window of real shards. These are a 64th of their size.
WITH_SMALL_SHARDS = """
from tfbert.commands.process import prepare_for_tensorflow
prepare_for_tensorflow()
from tfbert.cli.main import main
from tfbert.readers import parts
from tfbert.tasks.pretraining import cutting
parts.PART_BYTES //= 64
cutting.SHARD_TOKENS //= 64
main()
"""
AS_LETTERS = str.maketrans("0123456789", "ilmnoprstu")
QUICK_MODEL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32}


def varied(corpus: list[Path], folder: Path, megabytes: int) -> Path:
    """JSON Lines in files of up to 1 GB. A document is 5 to 15 of the corpus's paragraphs, drawn at random.

    It ends in new words, one for each 30 of its own, as a large corpus keeps bringing words that no tokenizer has met.
    """
    texts = (line for text in commands.documents(corpus) for line in text.split("\n") if line.strip())
    paragraphs = [json.dumps(text, ensure_ascii=False)[1:-1].encode() for text in texts]
    draw = random.Random(0)
    folder.mkdir()
    for first in range(0, megabytes, 1000):
        with (folder / f"{first:05d}.jsonl").open("wb") as file:
            while file.tell() < 1e6 * min(megabytes - first, 1000):
                text = rb"\n".join(draw.choices(paragraphs, k=draw.randint(5, 15)))
                new_words = draw.randbytes(3 * (text.count(b" ") // 30)).hex(" ", 3).translate(AS_LETTERS)
                file.write(b'{"text": "%s %s"}\n' % (text, new_words.encode()))
    return folder


def measured(command: Sequence[object]) -> tuple[dict[str, Any], str]:
    """The cost of a whole command, with its start, and its output."""
    began = time.perf_counter()
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read().strip()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    times = {"seconds": round(time.perf_counter() - began, 1), "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1)}
    return times | {"peak_memory_mb": round(usage.ru_maxrss * 1024 / 1e6)}, output


def prepared(text: Path, cache: Path, *flags: object) -> dict[str, Any]:
    return measured(commands.tfbert("prepare", "--train", text, "--cache-dir", cache, *flags, cores=ONE_CORE))[0]


def one_core(corpus: list[Path], work: Path) -> dict[str, Any]:
    import huggingface_hub

    text = varied(corpus, work / "text", 100)
    peer = ["taskset", "--cpu-list", *ONE_CORE, sys.executable, Path(__file__).parent / "peers/tokenizer.py"]
    result = {}
    for kind, name in VOCABULARIES.items():
        vocabulary = huggingface_hub.hf_hub_download(name, "tokenizer.json")
        result[kind] = {
            "tfbert": prepared(text, work, "--vocab", vocabulary),
            "tokenizers": json.loads(commands.run([*peer, vocabulary, text])),
        }
    return result


def size(corpus: list[Path], work: Path, gigabytes: int) -> dict[str, Any]:
    text, run = varied(corpus, work / "text", 1000 * gigabytes), work / "run"
    data = ["--vocab", commands.bert_vocabulary()]
    found = {"preparing": prepared(text, work, *data)}
    print(found, flush=True)
    for kind in ("tokens", "shards"):
        found[f"{kind}_mb"] = round(sum(path.stat().st_size for path in work.glob(f"stores/*/{kind}/*")) / 1e6)
    command = ["pretrain", "--train", text, *data, "--cache-dir", work, "--no-xla", "--model", "tiny", "--epochs", 10]
    command += ["--learning-rate", 1e-3, *commands.AS_BERT, "--log-every", 1, "--checkpoint-every", 10, "--output", run]
    for start in ("first_step", "resume", "late_resume"):
        if start == "late_resume":
            _move_to_the_last_epoch(run)
        (run / "metrics.jsonl").unlink(missing_ok=True)
        with Contender(commands.tfbert(*command), run) as training:
            first = training.lines[0]
            found[start] = {"step": first["step"], "seconds": round(first["seconds"], 1), **training.usage()}
            training.advance(19)
            found[start]["peak_memory_mb"] = training.peak_memory_mb()
    if gigabytes == 1:
        found["another_length"] = prepared(text, work, *data, "--max-length", 512)
    return found


def _move_to_the_last_epoch(run: Path) -> None:
    """Makes the newest checkpoint one of late in the run, which training would take days to reach."""
    record, folder = files.read_json(run / "run.json"), checkpoint_folders(run / "checkpoints")[-1]
    step = int(0.99 * record["total_steps"])
    cursor = Cursor(step - 100, 9, int(0.9 * sum(record["buckets"]["counts"])), [])
    state = safetensors.numpy.load_file(folder / "trainer.safetensors")
    state |= {name: np.full_like(state[name], step) for name in ("steps_done", "iterations")}
    safetensors.numpy.save_file(state, folder / "trainer.safetensors")
    index = {"format_version": 1, **Position(step, cursor).as_json()}
    digests = {path.name: files.file_digest(path) for path in folder.glob("*.safetensors")}
    files.write_json(folder / "checkpoint.json", index | {"sha256": digests, "checksum": files.digest(index)})
    folder.rename(folder.with_name(f"step-{step:08d}"))


@contextlib.contextmanager
def _server(work: Path) -> Iterator[str]:
    (work / "server").mkdir()
    with s3_server(work / "server") as endpoint:
        yield endpoint


def four_ranks(corpus: list[Path], work: Path) -> dict[str, Any]:
    """Four hosts that share a bucket with one file in it. Each has its own proxy, which counts what it is sent."""
    [path] = varied(corpus, work / "text", 200).iterdir()
    command = ["prepare", "--train", f"s3://{BUCKET}/corpus.jsonl", "--cache-dir", f"s3://{BUCKET}/cache"]
    with _server(work) as endpoint, contextlib.ExitStack() as stack:
        client_of(endpoint).put_file(str(path), f"{BUCKET}/corpus.jsonl")
        proxies = [stack.enter_context(Proxy(endpoint)) for _ in range(4)]
        ranks = []
        for rank, proxy in enumerate(proxies):
            own = {"HOROVOD_RANK": str(rank), "HOROVOD_SIZE": "4", "TFBERT_CACHE": str(work / f"host-{rank}")}
            environment = os.environ | environment_for(proxy.endpoint) | own
            process = subprocess.Popen(
                commands.tfbert(*command, "--vocab", commands.bert_vocabulary()), env=environment
            )
            ranks.append(stack.enter_context(process))
        if any([rank.wait() for rank in ranks]):  # noqa: C419
            raise SystemExit("A rank has failed.")
    return {"share_read": [round(proxy.sent["corpus.jsonl"] / path.stat().st_size, 3) for proxy in proxies]}


def bucket(corpus: list[Path], work: Path, steps: int = 1500) -> dict[str, Any]:
    """Two runs share one core, so that its drift is the same for both. The server's work takes from any core."""
    text = varied(corpus, work / "text", 150)
    files.write_json(work / "model.json", QUICK_MODEL)
    tfbert = ["taskset", "--cpu-list", *ONE_CORE, sys.executable, "-c", WITH_SMALL_SHARDS]
    flags = ["--train", text, "--vocab", commands.bert_vocabulary(), "--model", work / "model.json", "--no-xla"]
    flags += ["--mask-prob", 0.01, "--dropout", 0, "--total-batch-size", 32, "--steps", steps, "--log-every", 1]
    commands.run([*tfbert, "prepare", *flags, "--cache-dir", work / "cache"])
    shards = [path.stat().st_size for path in work.glob("cache/stores/*/shards/*")]
    flags += ["--local-cache-gb", sum(shards) / 10 / 1e9]
    with _server(work) as endpoint, Proxy(endpoint) as proxy, contextlib.ExitStack() as stack:
        for pattern in ("names/*", "shards/*", "*/store.json"):
            found = {
                f"{BUCKET}/{path.relative_to(work)}": path.read_bytes() for path in work.glob(f"cache/*/*/{pattern}")
            }
            client_of(endpoint).pipe(found)
        proxy.fault = lambda method, key: time.sleep(0.2)
        environment = environment_for(proxy.endpoint) | {"TFBERT_CACHE": str(work / "host")}
        runs = {}
        for name, cache in (("disk", work / "cache"), ("bucket", f"s3://{BUCKET}/cache")):
            command = [*tfbert, "pretrain", *flags, "--cache-dir", cache, "--output", work / name]
            runs[name] = stack.enter_context(Contender(command, work / name, environment))
            runs[name].advance(50)
        most = 0
        for run in runs.values():
            run.go_on()
        while any(run.is_running() for run in runs.values()):
            time.sleep(0.5)
            with contextlib.suppress(FileNotFoundError):
                most = max(most, sum(path.stat().st_size for path in work.glob("host/remote/shards/*")))
    lines = {name: commands.read_lines(work / name / "metrics.jsonl")[60:] for name in runs}
    began, ended = max(own[0]["time"] for own in lines.values()), min(own[-1]["time"] for own in lines.values())
    result: dict[str, Any] = {"store_mb": sum(shards) / 1e6, "most_on_the_host_mb": most / 1e6, "shards": len(shards)}
    result["shards_fetched"] = sum("/shards/" in key for key in proxy.keys("GET"))
    for name, own in lines.items():
        timed = [line for line in own if began <= line["time"] <= ended]
        result[name] = {
            "step_seconds": round((ended - began) / len(timed), 5),
            "tokens_per_second": round(sum(line["tokens"] for line in timed) / (ended - began)),
            "mean_wait_for_data_seconds": round(statistics.fmean(line["input_seconds"] for line in timed), 5),
            "weights": files.file_digest(work / name / "model/model.safetensors")[:12],
        }
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", nargs="+", required=True, help="Text or JSON Lines, with a paragraph a line.")
    parser.add_argument("--output", type=Path, default=RESULTS, help="Parts that it holds and that are not run stay.")
    names = ["one_core", "four_ranks", "bucket", "size"]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--gigabytes", nargs="+", type=int, default=[1, 10])
    arguments = parser.parse_args()
    parts = {part.__name__: part for part in (one_core, four_ranks, bucket) if part.__name__ in arguments.parts}
    if "size" in arguments.parts:
        parts |= {f"{count} GB": functools.partial(size, gigabytes=count) for count in arguments.gigabytes}
    exit_on_sigterm()
    commands.WORK.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        with tempfile.TemporaryDirectory(dir=commands.WORK) as work:
            result = part(find_files(arguments.corpus), Path(work))
        commands.update_json(arguments.output, {name: result | {"machine": commands.machine()}})
        print(name, json.dumps(result, indent=2), flush=True)


if __name__ == "__main__":
    main()
