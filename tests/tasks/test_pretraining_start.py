"""What `pretrain` may start from."""

import shutil

import pytest

from tests.support import CONFIG, read_metrics


@pytest.fixture
def pretrain(cli, toy, tmp_path, eagerly):
    flags = ["--train", toy.train, "--max-length", CONFIG.max_length, "--num-buckets", 1, "--output", tmp_path / "run"]
    return lambda start, *more: cli("pretrain", "--init-from", start, *flags, *more)


@pytest.mark.parametrize(("task", "way"), [("embed", "embed"), ("classify", "TASK"), ("tag", "TASK"), ("qa", "TASK")])
def test_a_model_that_would_lose_its_skill_is_refused(pretrain, trained, tmp_path, task, way):
    pretrain(trained(task), "--steps", 1).assert_refused(f"finetune {way} --init-from", "--bare-encoder")
    assert not (tmp_path / "run/checkpoints").exists()


def test_the_bare_encoder_is_trained_if_asked_for_and_such_a_run_resumes_without_the_flag(pretrain, trained, tmp_path):
    assert pretrain(trained("embed"), "--steps", 1, "--bare-encoder").code == 0
    assert not (tmp_path / "run/model/modules.json").exists()
    shutil.rmtree(tmp_path / "run/model")
    assert pretrain(trained("embed"), "--steps", 2).code == 0
    assert read_metrics(tmp_path / "run")[-1]["step"] == 2
