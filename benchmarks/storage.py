"""Times a run's steps with its folder on the disk, and in a bucket whose every answer comes late.

python benchmarks/storage.py --corpus wikipedia/ --model tiny --steps 400 --checkpoint-every 100

A shared machine's speed drifts by more than the difference. So the two runs train at the same time, each on its own
half of the cores, and swap halves in the next round. It needs SeaweedFS's `weed` on the PATH. The server and its proxy
take their time from any core.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from commands import CORES, bert_vocabulary, machine, read_lines, run, tfbert, update_json

from tfbert import urls

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.storage.server import BUCKET, Proxy, environment_for, s3_server

RESULTS = Path(__file__).parent / "results/storage.json"
_WARM_UP = 20  # Steps.
_HALF = len(CORES) // 2


class Run:
    def __init__(self, process: subprocess.Popen[bytes], output: str) -> None:
        self.process, self._began = process, time.time()
        self._metrics = (urls.working_copy(output) if urls.is_url(output) else Path(output)) / "metrics.jsonl"

    def is_training(self) -> bool:
        if self.process.poll() is not None:
            raise SystemExit(f"{self.process.args!r} ended too soon.")
        return bool(read_lines(self._metrics))

    def figures(self, ended: float) -> dict[str, float]:
        """By the clock, so that a step includes whatever it waits for."""
        times = [line["time"] for line in read_lines(self._metrics)]
        return {
            "seconds to the first step": round(times[0] - self._began, 1),
            "step seconds": round((times[-1] - times[_WARM_UP]) / len(times[_WARM_UP + 1 :]), 5),
            "seconds after the last step": round(ended - times[-1], 1),
        }


@contextlib.contextmanager
def started(flags: Sequence[object], output: str, cores: Sequence[int]) -> Iterator[Run]:
    command = tfbert("pretrain", *flags, "--log-every", 1, "--output", output, cores=cores)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield Run(process, output)
        finally:
            process.kill()


def side_by_side(flags: Sequence[object], folder: Path, number: int) -> dict[str, dict[str, float]]:
    halves = CORES[:_HALF], CORES[-_HALF:]
    with (
        started(flags, f"{folder}/{number}", halves[number % 2]) as disk,
        started(flags, f"s3://{BUCKET}/{number}", halves[1 - number % 2]) as bucket,
    ):
        while not disk.is_training():
            time.sleep(0.1)
        disk.process.send_signal(signal.SIGSTOP)  # The other starts later, as it takes the lease first.
        while not bucket.is_training():
            time.sleep(0.1)
        disk.process.send_signal(signal.SIGCONT)
        running, found = {"disk": disk, "bucket": bucket}, {}
        while running:
            time.sleep(0.1)
            for kind in [kind for kind, job in running.items() if job.process.poll() is not None]:
                if (job := running.pop(kind)).process.returncode:
                    raise SystemExit(f"{job.process.args!r} failed.")
                found[kind] = job.figures(ended=time.time())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--latency", type=float, default=0.2, help="Seconds.")
    parser.add_argument("--rounds", type=int, default=6, help="An even number.")
    options, flags = parser.parse_known_args()  # Any other flags go to `pretrain`.
    rounds = []
    with tempfile.TemporaryDirectory() as name:
        (server := Path(name, "server")).mkdir()
        with s3_server(server) as endpoint, Proxy(endpoint) as proxy:
            proxy.fault = lambda method, key: time.sleep(options.latency)
            os.environ.update(environment_for(proxy.endpoint), TFBERT_CACHE=f"{name}/copies")
            data = ["--train", options.corpus, "--vocab", bert_vocabulary(), "--cache-dir", f"{name}/cache", *flags]
            run(tfbert("pretrain", *data, "--steps", _WARM_UP, "--output", f"{name}/compiling", cores=CORES[:_HALF]))
            for number in range(options.rounds):
                rounds.append(side_by_side(data, Path(name), number))
                print(rounds[-1], flush=True)
    ratios = [found["bucket"]["step seconds"] / found["disk"]["step seconds"] for found in rounds]
    summary = {
        "bucket over disk": round(statistics.fmean(ratios), 4),
        "standard error": round(statistics.stdev(ratios) / len(ratios) ** 0.5, 4),
    }
    print(summary)
    setting = " ".join([*flags, f"--latency {options.latency}"])
    update_json(RESULTS, {"machine": machine(), setting: summary | {"rounds": rounds}})


if __name__ == "__main__":
    main()
