"""--tracker mlflow, against a real server."""

import collections
import importlib.util
import json
import os
import shutil
import threading

import pytest

import tfbert
from tests.jobs import EAGERLY, Job, two_ranks, wait_until
from tests.storage.conftest import s3  # noqa: F401
from tests.storage.test_runs import FLAGS, after_step, terminate  # noqa: F401
from tests.support import read_lines, read_metrics
from tests.tracking.conftest import PASSWORD
from tfbert.config import RunSettings
from tfbert.distributed.communicator import LocalCommunicator
from tfbert.errors import Diverged, HostsChanged, UserError
from tfbert.run_folder import RunFolder
from tfbert.tracking import tracking

# ruff: noqa: F811


@pytest.fixture
def command(shallow):
    return ["pretrain", *shallow.flags(), "--eval", shallow.held_out, *FLAGS.split(), "--tracker", "mlflow"]


def logged(run, name):
    return [(line["step"], line[name]) for line in read_metrics(run) if name in line]


def assert_has_all(mlflow, run):
    for name in ("loss", "learning_rate", "eval_mlm_loss"):
        assert mlflow.curve(name) == logged(run, name)
    scores, found = json.loads((run / "eval.json").read_text()), mlflow.run
    assert [value for _, value in mlflow.curve("final_mlm_loss")] == [scores["mlm_loss"]]
    assert (found["status"], found["tags"]["tfbert.verdict"]) == ("FINISHED", scores["verdict"])


def test_one_run_across_kills_a_stop_and_a_longer_schedule(mlflow, cli, command, after_step, eagerly, tmp_path):
    run, brake = tmp_path / "run", tmp_path / "brake"
    brake.touch()
    killed = ["-m", "tests.unruly", "waits-after-step-3", *command, "--checkpoint-every", 0]
    with Job(killed, run, {"BRAKE": str(brake), **EAGERLY}) as job:
        job.wait_for(lambda: mlflow.has_step(3), pause=0.5)
        job.process.kill(), job.process.wait()
    assert (mlflow.run["status"], RunFolder(run).has_progress) == ("RUNNING", False)

    after_step[4] = terminate
    assert cli(*command, "--output", run).code == 143
    assert mlflow.run["status"] == "KILLED"

    moved = run.rename(tmp_path / "moved")
    after_step[5] = lambda: wait_until(lambda: mlflow.run["status"] == "RUNNING", pause=0.2)
    [scores] = cli(*command, "--output", moved).json_lines()
    assert_has_all(mlflow, moved)
    assert [step for step, _ in mlflow.curve("step_seconds")] == [1, 2, 3, 4, 5, 6]  # It differs at each attempt.
    assert mlflow.run["metrics"]["final_mlm_loss"] == scores["mlm_loss"]
    assert (mlflow.run["run_name"], mlflow.run["params"]["optimizer"]) == ("run", "adamw")

    before = mlflow.run
    cli(*command, "--output", moved, "--seed", 1).assert_refused("a different run")
    assert "has finished" in cli(*command, "--output", moved).err
    assert (mlflow.run, len(mlflow.curve("final_mlm_loss"))) == (before, 1)

    [scores] = cli(*command, "--output", moved, "--steps", 9).json_lines()
    rates, found = mlflow.curve("learning_rate"), mlflow.run
    assert [*dict(rates).items()] == logged(moved, "learning_rate")
    assert [step for step, _ in rates] == [1, 2, 3, 4, 5, 5, 6, 6, 7, 8, 9]  # The first decay was taken back.
    assert (found["status"], found["metrics"]["final_mlm_loss"]) == ("FINISHED", scores["mlm_loss"])
    assert (found["params"]["steps"], json.loads(found["tags"]["tfbert.changed"])["steps"]) == ("6", "9")


def test_a_server_that_hangs_holds_up_nothing_and_catches_up_later(
    mlflow, cli, command, eagerly, tmp_path, monkeypatch
):
    run, is_over = tmp_path / "run", threading.Event()
    mlflow.proxy.fault = lambda method, key: is_over.wait(600) and "drop"
    with monkeypatch.context() as briefly:
        briefly.setenv("TFBERT_TRACKER_SECONDS", "0.5")
        briefly.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "600")
        outcome = cli(*command, "--output", run)
    assert (outcome.code, mlflow.runs()) == (0, []), outcome.err
    assert "MLflow may lack the curves, the scores and the run's status" in outcome.err
    is_over.set()
    mlflow.proxy.fault = lambda method, key: None
    shutil.copytree(run, longer := tmp_path / "longer")
    assert "has finished" in cli(*command, "--output", run).err
    assert_has_all(mlflow, run)

    mlflow.ask("runs/delete", {"run_id": mlflow.run["run_id"]})
    assert cli(*command, "--output", longer, "--steps", 8).code == 0
    assert_has_all(mlflow, longer)  # Without the decay that was never sent.


def test_an_outage_and_lost_answers_leave_no_gap_and_no_double(mlflow, cli, command, after_step, eagerly, tmp_path):
    asked = collections.Counter()

    def losing_the_first_answers(method, key):
        asked[key] += 1
        return "lose" if asked[key] <= (3 if key.endswith("log-batch") else 1) else None

    def recover():
        mlflow.proxy.fault = losing_the_first_answers
        wait_until(lambda: mlflow.has_step(3), pause=0.2)

    mlflow.proxy.fault = lambda method, key: "drop"
    after_step[3] = recover
    outcome = cli(*command, "--output", tmp_path / "run")
    assert (outcome.code, outcome.err.count("MLflow fails"), "may lack" in outcome.err) == (0, 1, False), outcome.err
    assert_has_all(mlflow, tmp_path / "run")
    written = "".join(path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file())
    assert PASSWORD not in outcome.out + outcome.err + written + str(mlflow.run)


def test_a_run_in_a_bucket_goes_on_from_an_empty_disk(mlflow, s3, cli, command, after_step, eagerly, tmp_path):
    after_step[3] = terminate
    assert cli(*command, "--output", s3 / "run").code == 143
    s3.wipe_disk()
    assert cli(*command, "--output", s3 / "run").code == 0
    assert_has_all(mlflow, s3.download("run", tmp_path / "copy"))
    assert mlflow.run["tags"]["tfbert.output"] == s3 / "run"


@pytest.mark.cluster
def test_two_ranks_and_two_phases_are_one_run(mlflow, shallow, tmp_path):
    (config := tmp_path / "run.yaml").write_text("phases: [{steps: 2, total-batch-size: 2}, {steps: 2}]")
    command = ["pretrain", *shallow.flags(), "--eval", shallow.held_out, "--config", config, "--tracker", "mlflow"]
    command += ["--log-every", 1, "--num-buckets", 1, "--no-xla"]
    with Job(two_ranks("horovod", *command), tmp_path / "run", EAGERLY) as job:
        assert len(job.outcome().json_lines()) == 1
    assert_has_all(mlflow, tmp_path / "run")
    assert [mlflow.run["params"][f"phases/{number}/first_step"] for number in (1, 2)] == ["1", "3"]


def test_fine_tuning_in_python_sends_scores_but_no_texts(mlflow, labelled, eagerly, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", mlflow.id)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    rows, before = read_lines(labelled["classify"].held_out), {*os.environ}
    flags = {"init_from": labelled["classify"].held_out.with_name("start"), "steps": 1, "num_buckets": 1}
    model = tfbert.finetune("classify", train=rows[::2], eval=rows[1::2], output=tmp_path, tracker="mlflow", **flags)
    assert mlflow.run["metrics"]["final_accuracy"] == model.scores["accuracy"]
    assert not [row for row in rows if row["text"] in str(mlflow.run)]
    assert not [name for name in os.environ.keys() - before if name.startswith("MLFLOW_")]


@pytest.fixture
def follow(tmp_path):
    """Gives the block of a run whose log the test writes."""
    (folder := RunFolder(tmp_path)).begin(
        {}, {"task": "own", "settings": {"source": "https://me:hush@host/a?sig=hush"}}
    )
    return lambda: tracking(RunSettings(output=str(tmp_path), tracker="mlflow"), LocalCommunicator(), folder)


def test_every_kind_of_value_arrives_and_a_failure_says_so(mlflow, follow, tmp_path):
    first = {"step": 1, "time": 1.5, "loss": None, "source_tokens": [3, 4], "by": {"../a?": 0.5, "": 2}}
    lines = [
        json.dumps(first),
        "\0\0spoilt",
        *(json.dumps({"step": step, "loss": 1 / step}) for step in range(2, 1200)),
    ]

    def diverge():
        (tmp_path / "metrics.jsonl").write_text("\n".join(lines))  # The last line is not whole.
        raise Diverged("")

    with pytest.raises(Diverged), follow():
        diverge()
    assert mlflow.curve("loss") == [(1, "NaN"), *((step, 1 / step) for step in range(2, 1199))]
    expected = {"loss": 1 / 1198, "source_tokens/1": 3, "source_tokens/2": 4, "by/_._a_": 0.5, "by/_": 2}
    assert (mlflow.run["metrics"], mlflow.run["params"]) == (expected, {"source": "https://host/a"})
    assert mlflow.run["status"] == "FAILED"


def test_a_change_of_hosts_ends_no_run_and_telemetry_is_off(mlflow, follow, monkeypatch):
    def regroup():
        from mlflow.telemetry import utils

        monkeypatch.setattr(utils, "_IS_IN_CI_ENV_OR_TESTING", False)
        assert utils.is_telemetry_disabled()
        monkeypatch.setattr(utils, "_IS_IN_CI_ENV_OR_TESTING", True)
        wait_until(mlflow.runs, pause=0.2)
        raise HostsChanged

    with pytest.raises(HostsChanged), follow():
        regroup()
    wait_until(lambda: "tracker" not in [thread.name for thread in threading.enumerate()])
    assert mlflow.run["status"] == "RUNNING"


@pytest.mark.parametrize("uri", ["", "localhost:5000", "http://me:hu/sh@127.0.0.1", "http://127.0.0.1?token=hush"])
def test_an_unfit_uri_is_refused_before_any_work(cli, command, tmp_path, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    (outcome := cli(*command, "--output", tmp_path / "run")).assert_refused("MLFLOW_TRACKING_URI")
    assert ("hu" in outcome.err, (tmp_path / "run").exists()) == (False, False)


def test_a_missing_client_is_refused_in_a_script_too(shallow, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name != "mlflow" and find_spec(name, *more))
    flags = {"train": shallow.train, "vocab": shallow.vocab, "model": shallow.config, "max_length": 32}
    with pytest.raises(UserError, match="pip install mlflow-skinny"):
        tfbert.train(
            tfbert.tasks.Pretraining(), tfbert.config.TrainSettings.of(**flags, output=tmp_path, tracker="mlflow")
        )
    assert not (tmp_path / "run.json").exists()
