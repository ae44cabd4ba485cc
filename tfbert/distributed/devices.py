"""Which device each rank computes on, and what is wrong with that."""

import collections
import ctypes
import glob
import os
import re
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tfbert.distributed.communicator import Communicator
from tfbert.errors import UserError

REQUIRE_GPU = "TFBERT_REQUIRE_GPU"
_DRIVER_FILES = "/dev/nvidia[0-9]*"
_CPU_INFO = Path("/proc/cpuinfo")
_AMPERE = (8, 0)  # Its compute capability.
_BEFORE_BFLOAT16 = re.compile(r"SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?", re.IGNORECASE)  # oneDNN's instruction sets.
_REMEDY = (
    "Install CUDA's libraries with `pip install 'tensorflow[and-cuda]'`, and check the driver with nvidia-smi. "
    "With TF_CPP_MIN_LOG_LEVEL=0, TensorFlow says what it misses."
)


class Device(NamedTuple):
    """What one rank computes on."""

    host: str
    gpu: str | None = None  # The product's name; None for the CPU.
    bus_id: str | None = None  # The same for every process of the host, whatever its CUDA_VISIBLE_DEVICES.
    gpus_in_view: int = 0  # Those that TensorFlow could use.
    has_unusable_gpus: bool = False  # The driver has some, nobody has hidden them, and TensorFlow finds none.
    needs_gpu: bool = False
    memory: int = 0  # The GPU's, in bytes, if that is known.


def hide_gpus() -> None:
    """Keeps a command that only works on text off the GPUs, nearly all of whose memory TensorFlow would take."""
    import tensorflow as tf

    try:
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:  # The calling program has used TensorFlow already, and has its devices.
        return


def count_gpus() -> int:
    """How many GPUs TensorFlow could use. Asking takes none of their memory."""
    import tensorflow as tf

    return len(tf.config.list_physical_devices("GPU"))


def has_bfloat16() -> bool:
    """Whether this process's device multiplies in bfloat16 natively. Emulation is many times slower than float32.

    A processor's instructions for it are reached through oneDNN. Those of ARM have not been tried, and do not count.
    """
    import tensorflow as tf

    if gpus := tf.config.get_visible_devices("GPU"):
        return tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0)) >= _AMPERE
    is_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    if is_off or _BEFORE_BFLOAT16.fullmatch(os.environ.get("ONEDNN_MAX_CPU_ISA", "")) or not _CPU_INFO.exists():
        return False
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_CPU_INFO.read_text().split())


def all_have_bfloat16(ranks: Communicator) -> bool:
    """Whether no rank would emulate it, and so hold up the others. Every rank must call it."""
    return all(ranks.gather(has_bfloat16()))


def ask_driver(ordinal: int) -> tuple[str | None, int]:
    """A GPU's place on the PCI bus and its bytes of memory, if the driver tells. It takes none of that memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None, 0
    device = ctypes.c_int()
    text = ctypes.create_string_buffer(32)
    memory = ctypes.c_size_t()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        or driver.cuDeviceGetPCIBusId(text, len(text), device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    )
    return (None, 0) if failed else (text.value.decode(), memory.value)


def own_device() -> Device:
    import tensorflow as tf

    host = socket.gethostname()
    needs_gpu = os.environ.get(REQUIRE_GPU, "0") not in ("", "0")
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or count_gpus() > 0
        return Device(host, has_unusable_gpus=bool(glob.glob(_DRIVER_FILES)) and not hidden, needs_gpu=needs_gpu)
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")
    bus_id, memory = ask_driver(int(gpus[0].name.rpartition(":")[2]))
    return Device(host, name, bus_id, count_gpus(), needs_gpu=needs_gpu, memory=memory)


def gpu_memory(ranks: Communicator) -> int:
    """This rank's part of its GPU's bytes, or 0 without one. Every rank must call it."""
    own = own_device()
    return own.memory // sum((other.host, other.bus_id) == (own.host, own.bus_id) for other in ranks.gather(own))


def settle_devices(ranks: Communicator) -> None:
    """Tells the ranks of each other's devices, which decide whether the job `overlaps`.

    It refuses ranks that lack or share GPUs, at which NCCL would fail without saying why. Every rank must call it
    before its first collective on a GPU.
    """
    devices, transports = zip(*ranks.gather((own_device(), ranks.transport)), strict=True)
    ranks.overlaps = len(devices) > 1 and not any(device.gpu for device in devices)
    for rank, device in enumerate(devices):
        if device.gpu:
            continue
        lacking = f"Rank {rank}, on {device.host}, finds no GPU"
        if device.needs_gpu:
            raise UserError(f"{lacking}, and the job asks for one ({REQUIRE_GPU}). {_REMEDY}", on_all_ranks=True)
        if "NCCL" in transports:
            raise UserError(f"{lacking}, and the others send gradients by NCCL. {_REMEDY}", on_all_ranks=True)
    if "NCCL" in transports and (shared := sharing(devices)):
        raise UserError(f"{shared}, which NCCL refuses. Start one rank for each GPU.", on_all_ranks=True)


def sharing(devices: Sequence[Device]) -> str | None:
    """Names a GPU that has several ranks. Like NCCL, it goes by host and bus id."""
    users = collections.Counter((device.host, device.bus_id) for device in devices if device.bus_id)
    return next((f"{count} ranks share GPU {gpu} of {host}" for (host, gpu), count in users.items() if count > 1), None)


def describe(devices: Sequence[Device], transport: str) -> str:
    """A line for a run's opening that names the ranks' devices."""
    names = collections.Counter(device.gpu or "CPU" for device in devices)
    if len(devices) == 1:
        return f"Device: {next(iter(names))}."
    listed = ", ".join(f"{count} x {name}" for name, count in names.items())
    hosts = {device.host for device in devices}
    return f"Devices: {listed}, on {len(hosts)} host(s). Gradients travel by {transport}."


def warnings(devices: Sequence[Device], transport: str) -> Iterator[str]:
    """A warning for each thing that makes the job slower than its machines could be."""
    if idle := next((device for device in devices if device.has_unusable_gpus), None):
        yield f"{idle.host} has NVIDIA devices that TensorFlow cannot use, so it trains on the CPU. {_REMEDY}"
    ranks_on = collections.Counter(device.host for device in devices)
    if spare := next((device for device in devices if device.gpus_in_view > ranks_on[device.host]), None):
        yield (
            f"{spare.host} has {spare.gpus_in_view} GPUs, and this job uses {ranks_on[spare.host]}. "
            "Start a rank for each, by --workers, horovodrun or srun, or name those to use in CUDA_VISIBLE_DEVICES."
        )
    if shared := sharing(devices):
        yield f"{shared}, and so its memory and its time. Start one rank for each GPU."
    if len(devices) > 1 and transport != "NCCL" and any(device.gpu for device in devices):
        yield (
            f"Without NCCL, gradients go through host memory, by {transport}. "
            "Run `tfbert install-horovod --nccl`, and use the Horovod back end."
        )
