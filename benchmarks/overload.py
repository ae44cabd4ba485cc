"""Holds `tfbert serve` at twice its capacity, with bad requests mixed in and versions changing under it.

    python benchmarks/overload.py --data dev-v1.1.json

Versions take turns at two poolings of MiniLM, and a broken one comes between. Every answer is compared with what
`predict` gives for the version that it names. It writes results/overload.json.
"""

import argparse
import asyncio
import base64
import collections
import json
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import commands
import numpy as np
import psutil
from http_clients import MINILM, Connection, Running, body_of, closed_loop, running, texts_of

import tfbert

POOLINGS = ("mean", "cls")
VERSIONS = {1: "mean", 2: "cls", 3: None, 4: "mean", 5: "cls"}  # None is a broken one.
BAD = (
    b"{",
    b'{"input": [1, 2]}',
    b'{"input": ["a", null]}',
    b"[" * 5000,
    b"\xff",
    json.dumps({"input": [""] * 2000}).encode(),
)
BAD_SHARE = 0.05
TEXTS = 2000
TOLERANCE = 1e-4
IDLE_SECONDS = 2  # The server closes a connection after 5.


def add_version(base: Path, number: int, exports: dict[str, Path]) -> None:
    hidden = shutil.copytree(exports[VERSIONS[number] or "mean"], base / ".new")
    if not VERSIONS[number]:
        (hidden / "assets.extra/model.onnx").write_bytes(b"broken")
    hidden.rename(base / str(number))


async def overload(server: Running, texts: list[str], wanted: Any, seconds: float, publish: Any) -> dict[str, Any]:
    bodies = [*map(body_of, texts)]
    capacity, _ = await closed_loop(server.port, bodies, 32, 10)
    draw = random.Random(0)
    counts = collections.Counter[str]()
    idle: list[tuple[float, Connection]] = []
    memory = []

    async def one() -> None:
        while idle and time.monotonic() - idle[0][0] > IDLE_SECONDS:
            idle.pop(0)[1].writer.close()
        index = None if draw.random() < BAD_SHARE else draw.randrange(len(texts))
        try:
            connection = idle.pop()[1] if idle else await Connection.to(server.port)
            response = await connection.post(draw.choice(BAD) if index is None else bodies[index])
        except (OSError, EOFError):
            counts["lost"] += 1
            return
        idle.append((time.monotonic(), connection))
        if response.status == 429:
            counts["429"] += 1
        elif index is None:
            counts["bad, refused" if response.status in (400, 413) else "wrong"] += 1
        elif response.status == 200:
            version = int(response.headers["x-model-version"])
            found = np.frombuffer(base64.b64decode(json.loads(response.body)["data"][0]["embedding"]), np.float32)
            is_right = np.abs(found - wanted[VERSIONS[version]][index]).max() < TOLERANCE
            counts[f"right, version {version}" if is_right else "wrong"] += 1
        else:
            counts["wrong"] += 1

    async def change_versions() -> None:
        for number in VERSIONS:
            if number > 1:
                await asyncio.to_thread(publish, number)
            for _ in range(4):
                await asyncio.sleep(seconds / len(VERSIONS) / 4)
                memory.append(round(psutil.Process(server.process.pid).memory_info().rss / 1e6))

    began = time.monotonic()
    sent = 0
    async with asyncio.TaskGroup() as group:
        changing = group.create_task(change_versions())
        while not changing.done():
            while sent < 2 * capacity * (time.monotonic() - began):
                group.create_task(one())
                sent += 1
            await asyncio.sleep(0.005)
    figures = {"seconds": round(time.monotonic() - began), "capacity": round(capacity), "sent": sent}
    return figures | {"outcomes": {"wrong": 0, "lost": 0, **counts}, "memory_mb": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="SQuAD's JSON.")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/overload.json")
    options = parser.parse_args()
    texts = texts_of(options.data)["questions"][:TEXTS]
    exports = {pooling: commands.WORK / "overload" / pooling / "1" for pooling in POOLINGS}
    for pooling, folder in exports.items():
        if not folder.exists():
            commands.run(commands.tfbert("export", MINILM, "--pooling", pooling, "--onnx", "--output", folder.parent))
    wanted = {pooling: tfbert.load(MINILM).embed(texts, pooling=pooling, precision="float32") for pooling in POOLINGS}
    with tempfile.TemporaryDirectory() as name:
        base = Path(name)
        add_version(base, 1, exports)
        with running(commands.tfbert("serve", base)) as server:
            found = asyncio.run(
                overload(server, texts, wanted, options.seconds, lambda n: add_version(base, n, exports))
            )
    print(found)
    commands.update_json(options.output, {"machine": commands.machine(), **found})


if __name__ == "__main__":
    main()
