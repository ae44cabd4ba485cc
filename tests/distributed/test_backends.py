import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import tensorflow as tf

from tfbert import resources
from tfbert.distributed import backends, connect, launcher
from tfbert.errors import UserError

LAUNCHERS = [
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
]


def test_alone_it_is_local():
    assert connect().name == "local"


@pytest.mark.parametrize(("rank", "size"), LAUNCHERS)
def test_under_a_launcher_it_never_trains_alone(monkeypatch, rank, size):
    monkeypatch.setenv(rank, "1")
    monkeypatch.setenv(size, "2")
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", None)
    with pytest.raises(UserError, match="tfbert install-horovod"):
        connect()
    with pytest.raises(UserError, match="each of the 2 ranks would train alone"):
        connect("local")


def set_cluster(monkeypatch, task="worker", index=0, **jobs):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": task, "index": index}}))


def test_tf_config_counts_only_where_it_has_several_workers_and_is_not_overruled(monkeypatch):
    set_cluster(monkeypatch, worker=["a:1", "b:1"])
    assert connect("local").size == 1
    set_cluster(monkeypatch, worker=["a:1"], evaluator=["b:1"])
    assert connect().size == 1
    monkeypatch.delenv("TF_CONFIG")
    monkeypatch.setenv("HOROVOD_RANK", "0")
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    with pytest.raises(UserError, match="TF_CONFIG"):
        connect("tensorflow")


def test_the_chief_is_rank_0_and_ranks_of_a_host_are_counted(monkeypatch):
    set_cluster(monkeypatch, index=1, worker=["b:1", "a:2", "a:3"], chief=["a:1"])
    assert (launcher.launched_rank(), launcher.tf_cluster().local_place()) == (2, (1, 3))


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"worker": ["a:1"], "ps": ["b:1"]}, "'ps' tasks"),
        ({"worker": ["a:1", "a:1"]}, "of its own"),
        ({"worker": ["a", "b"]}, "host:port"),
        ({"worker": ["a:1", "b:1"], "index": 2}, "not in its cluster"),
        ({"worker": 2}, "should look like"),
    ],
)
def test_a_wrong_tf_config_is_named(monkeypatch, cluster, message):
    set_cluster(monkeypatch, **cluster)
    with pytest.raises(UserError, match=message):
        connect("tensorflow")


def test_workers_are_refused_where_they_could_not_work_together(cli, monkeypatch):
    command = ["doctor", "--self-test", "--workers", 2]
    cli(*command, "--comm-backend", "local").assert_refused("would train alone")
    monkeypatch.setattr("tfbert.distributed.workers.installed_version", lambda: None)
    cli(*command, "--comm-backend", "horovod").assert_refused("install-horovod")
    set_cluster(monkeypatch, worker=["a:1", "b:1", "c:1"])
    cli(*command).assert_refused("3 ranks have been launched already")


@pytest.fixture
def machine(monkeypatch):
    """TensorFlow's device configuration is a stand-in here: these tests need no GPU."""
    monkeypatch.setattr(tf, "config", mock.create_autospec(tf.config))
    monkeypatch.setattr(resources, "_cores_of", lambda _: set(range(8)))
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)

    def claim(gpus, local_rank, local_size):
        tf.config.list_physical_devices.return_value = gpus
        backends.claim_devices(SimpleNamespace(size=local_size, local_rank=local_rank, local_size=local_size))
        return tf.config

    return claim


def test_a_rank_takes_the_gpu_of_its_local_rank_with_memory_growth(machine):
    config = machine(["a", "b", "c"], 1, 2)
    config.set_visible_devices.assert_called_once_with("b", "GPU")
    config.experimental.set_memory_growth.assert_called_once_with("b", True)
    with pytest.raises(UserError, match="3 ranks on 2 GPUs"):
        machine(["a", "b"], 0, 3)


def test_without_gpus_ranks_share_the_cores(machine):
    machine([], 0, 4).threading.set_intra_op_parallelism_threads.assert_called_once_with(2)
