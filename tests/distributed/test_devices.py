"""GPUs are stand-ins here: TensorFlow's list of devices, CUDA's driver and the other ranks."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import pytest
import tensorflow as tf

from tests.support import CONFIG
from tfbert.backends import Backend, Inference
from tfbert.clusters.kubernetes import ClusterSettings, mpijob
from tfbert.commands import demo
from tfbert.distributed import backends, devices
from tfbert.distributed.devices import Device
from tfbert.distributed.horovod import HorovodCommunicator
from tfbert.errors import UserError
from tfbert.modeling import BertEncoder

FIRST, SECOND = (Device("a", "H100", bus_id, gpus_in_view=2) for bus_id in ("0000:17:00.0", "0000:2A:00.0"))


@pytest.fixture
def gpus(monkeypatch):
    """Gives TensorFlow so many GPUs, of which the last is this process's."""

    def install(count):
        found = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(count)]
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: found)
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: found[-1:])
        monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: {"device_name": "H100"})

    return install


def job_of(*places):
    return SimpleNamespace(transport="", gather=lambda _: places)


def test_a_gpu_is_known_by_the_drivers_bus_id(gpus, monkeypatch):
    def get_device(device, ordinal):
        ctypes.cast(device, ctypes.POINTER(ctypes.c_int))[0] = 20 + ordinal

    def get_bus_id(text, _, device):
        text.value = f"0000:{device.value}:00.0".encode()

    def get_memory(memory, device):
        ctypes.cast(memory, ctypes.POINTER(ctypes.c_size_t))[0] = device.value * 2**32

    gpus(2)
    driver = SimpleNamespace(
        cuInit=lambda _: 0, cuDeviceGet=get_device, cuDeviceGetPCIBusId=get_bus_id, cuDeviceTotalMem_v2=get_memory
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    assert devices.own_device()[1:4] == ("H100", "0000:21:00.0", 2)
    assert devices.gpu_memory(SimpleNamespace(gather=lambda own: [own, FIRST, own, own])) == 7 * 2**32
    driver.cuInit = lambda _: 100
    assert devices.ask_driver(0) == (None, 0)


def test_a_model_on_a_gpu_predicts_without_the_layout_for_cpus(monkeypatch):
    encoder = BertEncoder(CONFIG)
    with Inference().attached_to(encoder):
        assert type(encoder.backend) is Inference
    monkeypatch.setattr(type(encoder.weights[0].value), "device", "/job:localhost/replica:0/task:0/device:GPU:0")
    with Inference().attached_to(encoder):
        assert type(encoder.backend) is Backend


@pytest.mark.parametrize(
    ("in_view", "binding", "taken"), [(4, None, 3), (1, "gpu:per_task:1", 0), (2, "gpu:closest", 1)]
)
def test_the_last_of_four_tasks_takes_a_gpu_of_those_that_slurm_shows_it(gpus, monkeypatch, in_view, binding, taken):
    gpus(in_view)
    monkeypatch.setattr("os.environ", {"SLURMD_TRES_BIND": binding} if binding else {})
    monkeypatch.setattr(tf.config, "set_visible_devices", claim := mock.Mock())
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", mock.Mock())
    backends.claim_devices(SimpleNamespace(local_rank=3, local_size=4, size=1))
    assert claim.call_args.args[0].name.endswith(f"GPU:{taken}")


def test_nccl_needs_a_gpu_for_each_rank():
    devices.settle_devices(
        job_of((FIRST, "NCCL"), (SECOND, "NCCL"), (FIRST._replace(host="b"), "NCCL")),
    )
    devices.settle_devices(job_of((FIRST, "Gloo"), (FIRST, "Gloo")))
    with pytest.raises(UserError, match=r"2 ranks share GPU 0000:17:00\.0 of a, which NCCL refuses") as raised:
        devices.settle_devices(job_of((FIRST, "NCCL"), (FIRST, "NCCL")))
    assert raised.value.on_all_ranks
    with pytest.raises(UserError, match="Rank 1, on b, finds no GPU"):
        devices.settle_devices(job_of((FIRST, "NCCL"), (Device("b"), "Gloo")))


@pytest.mark.parametrize(
    ("found", "transport", "expected"),
    [
        ([FIRST, SECOND], "NCCL", []),
        ([Device("a"), Device("a")], "Gloo", []),
        ([FIRST], "local", ["a has 2 GPUs, and this job uses 1"]),
        ([FIRST, SECOND], "MPI", ["Without NCCL, gradients go through host memory, by MPI"]),
        ([FIRST, FIRST], "Gloo", ["2 ranks share GPU", "Without NCCL"]),
    ],
)
def test_what_slows_a_job_gets_a_warning(found, transport, expected):
    for warning, start in zip(devices.warnings(found, transport), expected, strict=True):
        assert warning.startswith(start)


@pytest.mark.parametrize(
    ("count", "nccl", "gloo", "expected"), [(1, 1, 1, "NCCL"), (0, 1, 1, "Gloo"), (1, 0, 1, "Gloo"), (1, 0, 0, "MPI")]
)
def test_horovods_transport(gpus, monkeypatch, count, nccl, gloo, expected):
    gpus(count)
    hvd = mock.Mock(nccl_built=lambda: nccl, gloo_enabled=lambda: gloo)
    monkeypatch.setattr("tfbert.distributed.horovod.load_horovod", lambda: hvd)
    monkeypatch.setattr("os.environ", environment := {})
    assert HorovodCommunicator().transport == expected
    assert environment["HOROVOD_CYCLE_TIME"] == ("1" if count else "3")


@pytest.mark.usefixtures("eagerly")
def test_a_run_names_its_device_and_warns_of_gpus_that_it_cannot_use(cli, shallow, gpus, tmp_path, monkeypatch):
    gpus(0)
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_DRIVER_FILES", f"{tmp_path}/nvidia[0-9]*")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    said = cli("pretrain", *shallow.flags(), "--steps", 1, "--num-buckets", 1, "--output", tmp_path / "run").err
    assert "\nDevice: CPU.\nWarning: " in said
    assert "has NVIDIA devices that TensorFlow cannot use" in said
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not devices.own_device().has_unusable_gpus


def test_a_kubernetes_job_with_gpus_does_not_train_on_the_cpu(cli, toy, gpus, tmp_path, monkeypatch):
    gpus(0)
    launcher = mpijob(ClusterSettings(gpus=1), [])["spec"]["mpiReplicaSpecs"]["Launcher"]
    variables = {entry["name"]: entry["value"] for entry in launcher["template"]["spec"]["containers"][0]["env"]}
    monkeypatch.setenv(devices.REQUIRE_GPU, variables[devices.REQUIRE_GPU])
    cli("pretrain", *toy.flags(), "--output", tmp_path).assert_refused("finds no GPU", "and-cuda")


@pytest.mark.parametrize("command", ["prepare", "buckets", "vocab", "tokenize", "demo"])
def test_work_on_text_hides_the_gpus(cli, toy, tmp_path, monkeypatch, command):
    class Hidden(Exception):
        pass

    def hide(*given):
        raise Hidden(given)

    monkeypatch.setattr(tf.config, "set_visible_devices", hide)
    monkeypatch.setattr(demo, "probe_horovod", dict)
    own = {
        "vocab": ["--train", toy.train, "--size", 90, "--output", tmp_path / "vocab.txt"],
        "tokenize": [toy.vocab],
        "demo": ["--output", tmp_path],
    }
    with pytest.raises(Hidden) as raised:
        cli(command, *own.get(command, toy.flags()))
    assert raised.value.args[0] == ([], "GPU")


@pytest.mark.parametrize(("count", "launched"), [(0, True), (1, False), (2, True)])
def test_the_demo_never_puts_two_ranks_on_one_gpu(gpus, tmp_path, monkeypatch, count, launched):
    gpus(count)
    monkeypatch.setattr(tf.config, "set_visible_devices", mock.Mock())
    monkeypatch.setattr(demo, "probe_horovod", lambda: {"gloo": True})
    for name in ("_make_corpus", "_report", "_run"):
        monkeypatch.setattr(demo, name, mock.Mock())
    demo.run_demo(tmp_path, 1)
    assert ("horovod.runner.launch" in demo._run.call_args.args[0]) == launched
