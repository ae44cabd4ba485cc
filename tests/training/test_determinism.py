import os

import pytest
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from tests.support import assert_same_weights, read_weights
from tests.tasks.test_every_family import back_to_step
from tfbert.tasks import Pretraining
from tfbert.training import Trainer

# Those whose GPU kernels raise under determinism, as far as a step might come to use them.
RAISING = {"Bincount", "DenseBincount", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"}


@pytest.fixture(autouse=True)
def _as_before(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
    yield
    tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.fixture
def command(shallow, tmp_path):
    return ["pretrain", *shallow.flags(), "--steps", 2, "--checkpoint-every", 1, "--no-xla", "--output", tmp_path]


@pytest.mark.usefixtures("eagerly")
def test_any_run_may_go_on_with_it_and_it_holds_for_steps_alone(cli, command, shallow, tmp_path, monkeypatch):
    assert cli(*command).code == 0
    finished, seen = read_weights(tmp_path), {}
    back_to_step(tmp_path, 1)

    def watch(owner, name):
        def watched(*given, **more):
            seen[name] = is_op_determinism_enabled()
            return original(*given, **more)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    for owner, name in ((Pretraining, "prepare"), (Trainer, "train_step"), (Pretraining, "score")):
        watch(owner, name)
    assert "Resuming after step 1." in cli(*command, "--deterministic", "--eval", shallow.held_out).err
    assert_same_weights(read_weights(tmp_path), finished, 1e-5)
    assert (seen, is_op_determinism_enabled()) == ({"prepare": False, "train_step": True, "score": False}, False)
    assert not tf.config.experimental.tensor_float_32_execution_enabled()
    assert os.environ["XLA_FLAGS"].split().count("--xla_gpu_deterministic_ops=true") == 1


@pytest.mark.parametrize("batching", ["pack", "bucket"])
def test_the_step_has_no_op_that_would_raise_on_a_gpu(cli, command, monkeypatch, batching):
    made, create = set(), tf.Graph._create_op_internal

    def noting(graph, op_type, *given, **more):
        made.add(op_type)
        return create(graph, op_type, *given, **more)

    assert cli("prepare", *command[1:]).code == 0  # So that no tokenizer is traced.
    monkeypatch.setattr(tf.Graph, "_create_op_internal", noting)
    assert cli(*command, "--deterministic", "--batching", batching, "--num-buckets", 2).code == 0
    assert ("Softmax" in made or "Exp" in made, made & RAISING) == (True, set())
