"""The peers: their environments, their settings, and the batches that each would make of the same sequences."""

import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import commands
import numpy as np
from cases import Workload
from turns import Contender

from tfbert import files, resources
from tfbert.cli.main import HUGE_PAGES
from tfbert.data.buckets import bucket_keys
from tfbert.data.examples import Features

REQUIREMENTS = {
    "keras-hub": ("keras-hub==0.32.0", "keras==3.15.1", "tensorflow==2.22.0"),  # It does not import with Keras 3.16.
    "transformers": ("transformers==5.27.1", "torch==2.13.0", "accelerate==1.15.0"),
    "setfit": ("setfit==1.2.0", "sentence-transformers==6.3.0", "transformers==5.27.1", "torch==2.13.0"),
    "infinity": ("infinity-emb[server,optimum,torch,logging]==0.0.78", "onnxruntime==1.32.0"),
    "infinity-openvino": (
        "infinity-emb[server,torch,logging]==0.0.78",
        "optimum-onnx==0.1.0",
        "onnxruntime-openvino==1.24.1",
    ),
}
_SCRIPTS = Path(__file__).parent / "peers"
_BUCKETS = 16  # Twice tfbert's default, for less padding.
_GROUP = 50  # transformers' LengthGroupedSampler sorts so many batches at a time.


class Peer(NamedTuple):
    library: str
    compiled: bool = False
    attention: str = "sdpa"  # For transformers: sdpa or eager.
    tuned: bool = True  # The settings that make a peer fast may cost it memory.

    @property
    def name(self) -> str:
        ways = ("no XLA", "XLA") if self.library == "keras-hub" else ("eager", "compiled")
        remarks = ["no SDPA"] * (self.attention != "sdpa") + ["untuned"] * (not self.tuned)
        return ", ".join([self.library, ways[self.compiled], *remarks])

    @property
    def script(self) -> Path:
        return _SCRIPTS / f"with_{self.library.replace('-', '_')}.py"

    def environment(self) -> dict[str, str]:
        """Huge pages and the pooling allocator, as tfbert has them; oneDNN, which is off on some processors."""
        if not self.tuned:
            return {}
        if self.library == "transformers":
            return {"GLIBC_TUNABLES": HUGE_PAGES, "THP_MEM_ALLOC_ENABLE": "1"}
        return {
            "GLIBC_TUNABLES": HUGE_PAGES,
            "KERAS_BACKEND": "tensorflow",
            "TF_CPU_ALLOCATOR_USE_BFC": "true",
            "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(resources.usable_memory() // 2**20),
            "TF_ENABLE_ONEDNN_OPTS": "0" if self.compiled else "1",
        }

    def job(self, workload: Workload) -> dict[str, object]:
        return {
            "config": dataclasses.asdict(workload.config) | {"model_type": workload.config.model_type},
            "task": workload.task,
            "precision": workload.precision,
            "compiled": self.compiled,
            "attention": self.attention,
        }

    def start(self, work: Path, workload: Workload, batches: list[Features]) -> Contender:
        folder = Path(tempfile.mkdtemp(dir=work))  # PyTorch's compiler cannot work in a path with spaces.
        files.write_json(folder / "job.json", self.job(workload))
        for number, batch in enumerate(batches):
            np.savez(folder / f"batch-{number:03d}.npz", **batch)
        cold = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}  # As for the others, nothing is compiled yet.
        return Contender([python_of(self.library), self.script, folder], folder, self.environment() | cold)

    def batches(self, workload: Workload, cycle: int) -> list[Features]:
        """The longest batch of an epoch, and then `cycle` that stand for all of it: at evenly spaced quantiles."""
        examples, size = workload.examples, workload.case.batch
        ids = np.random.default_rng(0).permutation(int(examples.histogram.sum()))
        lengths, quantiles = examples.lengths(ids), [1.0, *((np.arange(cycle) + 0.5) / cycle)]
        if self.library == "keras-hub":
            keys = np.array(bucket_keys(int(lengths.min()), int(lengths.max()), _BUCKETS))
            buckets = np.searchsorted(keys, lengths)
            chosen = np.quantile(buckets, quantiles, method="nearest")
            return [examples.load(ids[buckets == bucket][:size], int(keys[bucket]), 0) for bucket in chosen]
        group = ids[np.argsort(lengths[: _GROUP * size])].reshape(_GROUP, size)
        members = [group[min(int(quantile * _GROUP), _GROUP - 1)] for quantile in quantiles]
        return [examples.load(batch, int(examples.lengths(batch).max()), 0) for batch in members]

    def weigh(self, work: Path, workload: Workload) -> int:
        """Peak memory in MB over two steps on the longest batch. It does not drift, so it is measured only once."""
        facts = [self, self.job(workload), workload.case, workload.examples.store.fingerprint, commands.machine()]
        code = [REQUIREMENTS[self.library], self.environment(), files.file_digest(self.script)]
        path = commands.WORK / "peak-memory" / f"{files.digest([facts, code])}.json"
        if not path.exists():
            with self.start(work, workload, self.batches(workload, 0) * 2) as contender:
                contender.advance(1)  # The first step makes the optimizer's state only at its end.
                path.parent.mkdir(exist_ok=True)
                files.write_json(path, {"peak_memory_mb": contender.peak_memory_mb()})
        return files.read_json(path)["peak_memory_mb"]


PEERS = {
    "keras-hub": Peer("keras-hub"),
    "keras-hub-xla": Peer("keras-hub", compiled=True),
    "keras-hub-untuned": Peer("keras-hub", tuned=False),
    "transformers": Peer("transformers"),
    "transformers-no-sdpa": Peer("transformers", attention="eager"),
    "transformers-compiled": Peer("transformers", compiled=True),
    "transformers-untuned": Peer("transformers", tuned=False),
}


def python_of(library: str) -> Path:
    """Sets the library's environment up, if that has not been done."""
    folder, wanted = commands.WORK / "environments" / library, " ".join(REQUIREMENTS[library])
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted}", file=sys.stderr)
        if not python.exists():
            commands.run([sys.executable, "-m", "venv", folder])
        commands.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[library]])
        stamp.write_text(wanted)
    return python
