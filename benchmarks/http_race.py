"""Races `tfbert serve` against infinity-emb over HTTP on loopback, with MiniLM from raw text.

    python benchmarks/http_race.py --data dev-v1.1.json

A request has one of SQuAD's questions or paragraphs. All servers stay up, and take turns. It writes
results/http_race.json. A peer is named by its file, as `peers/to_onnx.py` writes them, or torch, and by its batch size.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import commands
import huggingface_hub
import numpy as np
import serving_race
from http_clients import MINILM, Running, ask, body_of, closed_loop, running, texts_of
from rivals import python_of
from turns import spread

from tfbert.commands.process import prepare_for_tensorflow
from tfbert.config.serving import RUNTIMES

PEERS = ("plain:8", "plain:16", "fused:32", "plain:16:openvino", "int8:8", "int8:32", "fused_int8:16")
LOADS = (("questions", 32), ("paragraphs", 32), ("questions", 1))
_ALONE = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}


def infinity(peer: str, files: Path) -> list[object]:
    """The command of a peer such as plain:32:openvino. A folder of its own holds the one file that it should take."""
    kind, batch_size, *provider = peer.split(":")
    folder = files / f"infinity-{kind}"
    if not folder.exists():
        patterns = ["*.json", "vocab.txt", *["model.safetensors"] * (kind == "torch")]
        shutil.copytree(huggingface_hub.snapshot_download(MINILM, allow_patterns=patterns), folder)
        if kind != "torch":
            shutil.copy(files / f"{kind}.onnx", folder / "model.onnx")
    engine = ["--engine", "torch"] if kind == "torch" else ["--engine", "optimum", "--onnx-disable-optimize"]
    engine += ["--device", "cpu", "--batch-size", batch_size]
    model = ["--model-id", ".", "--pooling-method", "mean", "--served-model-name", "model"]
    server = ["--url-prefix", "/v1", "--log-level", "error", "--no-model-warmup", "--no-bettertransformer"]
    program = python_of("-".join(["infinity", *provider])).with_name("infinity_emb")
    # It finds a local file only from within its folder.
    return ["env", "--chdir", folder, program, "v2", *engine, *model, *server]


def vector_from(server: Running, text: str) -> np.ndarray:
    response = asyncio.run(ask(server.port, body_of(text)))
    return np.frombuffer(base64.b64decode(json.loads(response.body)["data"][0]["embedding"]), np.float32)


def own_milliseconds(signature: Any, texts: list[str], seconds: float) -> float:
    """The median from a text to its vector, with no server."""
    times: list[float] = []
    while sum(times) < seconds:
        inputs = {"text": np.array([texts[len(times) % len(texts)].encode()], object)}
        began = time.perf_counter()
        signature(inputs)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def race(servers: dict[str, Running], texts: list[str], clients: int, options: Any, own: dict[str, Any]) -> Any:
    bodies = [*map(body_of, texts)]
    rates: dict[str, list[float]] = {name: [] for name in servers}
    times: dict[str, list[float]] = {name: [] for name in servers}
    alone: dict[str, list[float]] = {name: [] for name in own if clients == 1}
    for server in servers.values():
        asyncio.run(closed_loop(server.port, bodies, clients, 1))
    for _ in range(options.turns):
        for name, server in servers.items():
            time.sleep(0.3)  # The last one's threads stop spinning.
            rate, found = asyncio.run(closed_loop(server.port, bodies, clients, options.seconds))
            rates[name].append(rate)
            times[name] += found
            if name in alone:
                alone[name].append(own_milliseconds(own[name], texts, options.seconds))
    return {
        name: {
            "requests_a_second": spread(rates[name]),
            "median_ms": round(1000 * statistics.median(times[name]), 2),
            "p99_ms": round(1000 * float(np.percentile(times[name], 99)), 1),
        }
        | ({"without_the_server_ms": round(statistics.median(alone[name]), 2)} if name in alone else {})
        for name in servers
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="SQuAD's JSON.")
    parser.add_argument("--runtimes", nargs="*", default=RUNTIMES)
    parser.add_argument("--peers", nargs="*", default=PEERS)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="Of a turn.")
    parser.add_argument("--exported", type=Path, nargs=2, help="Our version and the peer's files, if they exist.")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/http_race.json")
    options = parser.parse_args()
    texts = texts_of(options.data)
    ours, theirs = options.exported or serving_race.exported(MINILM, commands.WORK / "latency")
    contenders = {f"tfbert {name}": commands.tfbert("serve", ours, "--runtime", name) for name in options.runtimes}
    contenders |= {f"infinity {peer}": infinity(peer, theirs) for peer in options.peers}
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(running(command, _ALONE)) for name, command in contenders.items()}
        first, *others = (vector_from(server, texts["questions"][0]) for server in servers.values())
        assert all(first @ other > 0.95 for other in others), "A server gives other vectors."
        prepare_for_tensorflow()
        from tfbert.server.exports import Export

        own = {f"tfbert {name}": Export(ours, 1, name).signature("embed") for name in options.runtimes}
        results = {
            "seconds to the first answer": {name: round(x.seconds_to_first_answer, 1) for name, x in servers.items()}
        }
        for kind, clients in LOADS:
            results[f"{kind}, {clients} client(s)"] = race(servers, texts[kind], clients, options, own)
    for title, found in results.items():
        print(title, *(f"  {name}: {figures}" for name, figures in found.items()), sep="\n")
    commands.update_json(options.output, {"machine": serving_race.machine(), **results})


if __name__ == "__main__":
    main()
