"""Finds out what works on this machine. Native code is tried in a child process, in case it crashes."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from tfbert import files, urls
from tfbert.distributed import horovod_build
from tfbert.resources import usable_cores
from tfbert.run.file_systems import Finding
from tfbert.storage import check_url
from tfbert.version import __version__

_TENSORFLOW = """
import keras, tensorflow as tf
assert int(tf.function(lambda x: x + 1, jit_compile=True)(tf.constant(1))) == 2
found = {"tensorflow": tf.__version__, "keras": keras.__version__, "gpus": len(tf.config.list_physical_devices("GPU"))}
"""
_TEXT = """
import tensorflow_text
from tfbert.text import Normalization, Tokenizer, Vocabulary, vocabulary
tokenizer = Tokenizer(Vocabulary([*vocabulary.SPECIAL_TOKENS, "a"], Normalization()))
assert tokenizer(["A"]).ids.to_list() == [[5]]
found = {"version": tensorflow_text.__version__}
"""
_HOROVOD = """
import horovod.tensorflow as hvd
found = {"gloo": bool(hvd.gloo_built()), "mpi": bool(hvd.mpi_built()), "nccl": bool(hvd.nccl_built())}
"""


def probe_horovod() -> dict[str, Any]:
    """Which of gloo, mpi and nccl Horovod was built with, or an `error`."""
    return _probe(_HOROVOD) if horovod_build.installed_version() else {"error": "not installed"}


def examine() -> Iterator[Finding]:
    cache = os.environ.get("TFBERT_CACHE", "")
    if urls.is_url(cache):
        check_url(cache)
    yield Finding("ok", "tfbert", f"{__version__} on Python {platform.python_version()}, {usable_cores()} cores")
    yield Finding("ok", "Cache", urls.as_urls(str(files.cache_folder())))

    found = _probe(_TENSORFLOW)
    if "error" in found:
        yield Finding(
            "broken", "TensorFlow", f"{found['error']}. Run `pip install .` in your checkout, in a new environment."
        )
        return
    yield Finding("ok", "TensorFlow", f"{found['tensorflow']} with Keras {found['keras']}; XLA compiles")
    if found["gpus"]:
        yield Finding("ok", "GPU", f"{found['gpus']} found")
    else:
        yield Finding("missing", "GPU", "training runs on the CPU. With one, `pip install 'tensorflow[and-cuda]'`.")

    found = _probe(_TEXT)
    if "error" in found:
        yield Finding("broken", "tensorflow-text", f"{found['error']}. Its version must match TensorFlow's.")
    else:
        yield Finding("ok", "tensorflow-text", f"{found['version']}; the tokenizer runs")
    yield from _examine_horovod()


def _examine_horovod() -> Iterator[Finding]:
    version = horovod_build.installed_version()
    found = probe_horovod()
    if not version:
        yield Finding(
            "missing", "Horovod", "several workers need --workers or TF_CONFIG. `tfbert install-horovod` builds it."
        )
    elif "error" in found:
        yield Finding("broken", "Horovod", f"{found['error']}. Run `tfbert install-horovod --force`.")
    else:
        yield Finding("ok", "Horovod", f"{version} with {', '.join(name for name in found if found[name])}")
        if not found["mpi"]:
            remedy = "Run" if horovod_build.mpi_found() else "Install Open MPI and run"
            yield Finding("missing", "MPI", f"horovodrun uses Gloo. {remedy} `tfbert install-horovod --mpi`.")
    if "error" in found and (tools := horovod_build.missing_build_tools()):
        detail = f"building Horovod needs {' and '.join(tools)}: {horovod_build.COMPILER_HINT}."
        yield Finding("missing", "Build tools", detail)


def _probe(code: str) -> dict[str, Any]:
    """Runs code that sets `found`."""
    command = [sys.executable, "-c", f"{code}\nimport json\nprint(json.dumps(found))"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        return {"error": (result.stderr.strip().splitlines() or [f"exit code {result.returncode}"])[-1].rstrip(".")}
    return json.loads(result.stdout.splitlines()[-1])
