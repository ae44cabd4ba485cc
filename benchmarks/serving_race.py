"""Our exports against ONNX Runtime, on the same token ids and in interleaved turns. `latency.py` runs it."""

import functools
import hashlib
import importlib.metadata
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import commands
import numpy as np
from turns import spread

import tfbert

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"]
LENGTH, ROWS = 32, (1, 32)
_OURS = ("tfbert", "tfbert onnx", "tfbert int8")
_PEERS = {"onnxruntime": "plain.onnx", "onnxruntime fused": "fused.onnx", "onnxruntime int8": "int8.onnx"}
_PEERS["onnxruntime fused int8"] = "fused_int8.onnx"
_FLOAT_PEERS = ("onnxruntime", "onnxruntime fused")
_INT8_PEERS = ("onnxruntime int8", "onnxruntime fused int8")
_TURN = 0.4  # Seconds, but at least one request.
_REST = 0.2  # Seconds, in which the threads of the last contender stop spinning.


def exported(model: str, work: Path) -> tuple[Path, Path]:
    """Our version's folder and the peer's. Ours is made again when tfbert's source has changed."""
    source, name = Path(tfbert.__file__).parent, model.rpartition("/")[2]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(source.rglob("*.py")))).hexdigest()
    ours, theirs = work / f"tfbert-{digest[:8]}" / name, work / "onnx" / name
    if not (ours / "1").is_dir():
        commands.run(commands.tfbert("export", model, "--output", ours, "--onnx", "--quantize", "int8"))
    if not all((theirs / file).is_file() for file in _PEERS.values()):
        commands.run([sys.executable, Path(__file__).parent / "peers/to_onnx.py", model, theirs])
    return ours / "1", theirs


def race(ours: Path, theirs: Path, turns: int) -> dict[str, Any]:
    """For each number of rows, each contender's milliseconds, and their ratio to the faster peer of their precision."""
    import onnxruntime

    from tfbert.serving.replay import Server

    server = Server(ours)
    paths = {"tfbert onnx": ours / "assets.extra/model.onnx", "tfbert int8": ours / "assets.extra/model_int8.onnx"}
    paths |= {name: theirs / file for name, file in _PEERS.items()}
    sessions = {name: onnxruntime.InferenceSession(path) for name, path in paths.items()}
    results: dict[str, Any] = {}
    for rows in ROWS:
        ids = np.random.default_rng(0).integers(1000, 20_000, (rows, LENGTH), np.int32)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        requests = {"tfbert": functools.partial(server.run, "token_ids", inputs)}
        for name, session in sessions.items():
            typed = {taken.name: inputs[taken.name].astype(taken.type[7:-1]) for taken in session.get_inputs()}
            requests[name] = functools.partial(session.run, None, typed)
        first = {name: request() for name, request in requests.items()}  # Which also warms them up.
        [found] = first["tfbert"].values()
        for name in _FLOAT_PEERS:
            np.testing.assert_allclose(found, first[name][0], atol=1e-3, err_msg=f"{name} gives other answers.")
        times: dict[str, list[float]] = {name: [] for name in requests}
        for _ in range(turns):
            for name, request in requests.items():
                times[name].append(_turn(request))
        exact, quantized = (min(map(times.get, peers), key=statistics.median) for peers in (_FLOAT_PEERS, _INT8_PEERS))
        results[f"{rows} x {LENGTH}"] = {
            name: {
                "milliseconds": spread(own, 2),
                "times_the_peers": spread(np.divide(own, quantized if "int8" in name else exact).tolist(), 2),
            }
            for name, own in times.items()
        }
    return results | {"megabytes": _megabytes({"tfbert": ours / "variables", **paths})}


def _turn(request: Callable[[], object]) -> float:
    """The median milliseconds."""
    time.sleep(_REST)
    times: list[float] = []
    while sum(times) < _TURN:
        began = time.perf_counter()
        request()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def _megabytes(paths: Mapping[str, Path]) -> dict[str, int]:
    files = {name: list(path.iterdir()) if path.is_dir() else [path] for name, path in paths.items()}
    return {name: round(sum(file.stat().st_size for file in found) / 1e6) for name, found in files.items()}


def machine() -> dict[str, Any]:
    return commands.machine() | {"onnxruntime": importlib.metadata.version("onnxruntime")}


def table(results: Mapping[str, Any]) -> Iterator[str]:
    """Median milliseconds, with the ratio in brackets."""
    names = [*_OURS, *_PEERS]
    yield f"| Model | Rows | {' | '.join(names)} |"
    yield "|---" * (2 + len(names)) + "|"
    for model, sizes in results.items():
        for rows in ROWS:
            found = (sizes[f"{rows} x {LENGTH}"][name] for name in names)
            cells = (f"{one['milliseconds']['median']:,.1f} ({one['times_the_peers']['median']:.2f})" for one in found)
            yield f"| {model.rpartition('/')[2]} | {rows} | {' | '.join(cells)} |"
