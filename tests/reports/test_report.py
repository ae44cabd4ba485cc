import json
import shutil

import numpy as np
import pytest

from tests.jobs import Job
from tests.support import python, read_metrics
from tfbert.reports import RunHistory, charts
from tfbert.reports.history import Series
from tfbert.run_folder import RunFolder


def test_the_history_is_that_of_the_logs(runs):
    restarted, killed = (RunHistory.read(RunFolder(run)) for run in runs)
    lines = read_metrics(runs[0])
    assert restarted.series["loss"].values.tolist() == [line["loss"] for line in lines]
    assert restarted.series["eval_loss"].steps.tolist() == [4, 8]
    assert charts.layers_of(restarted) == ["embeddings", "layer.0", "layer.1", "heads"]
    assert [(found["step"], found["changed"]) for found in restarted.restarts] == [(4, {"accumulate": 2})]
    assert (killed.finished, killed.step, killed.scores["step"], killed.restarts) == (False, 6, 4, [])


def test_a_long_curve_keeps_its_spike():
    values = np.ones(100_000)
    values[[500, 77_777]] = np.nan, 9
    steps, low, mean, high = charts._downsampled(Series(np.arange(1.0, 100_001), values))
    assert (len(steps), steps[-1], low.min(), high.max()) == (400, 100_000, 1, 9)
    assert mean[2] == 1 < mean.max() < 1.1


@pytest.mark.parametrize(
    "log", [None, "", '{"step": 1, "loss": null, "trust_ratio_by_layer": {"heads": 0}}\n', "\0\0\n[]\n{}\n"]
)
def test_a_run_with_nothing_to_show(cli, runs, tmp_path, log):
    shutil.copy(runs[0] / "run.json", tmp_path)
    if log is not None:
        (tmp_path / "metrics.jsonl").write_text(log)
    assert cli("report", tmp_path, "--output", tmp_path / "a.html").code == 0
    assert "not finished" in (tmp_path / "a.html").read_text()


def test_mistakes(cli, runs, tmp_path):
    cli("report", runs[1].parent, "--output", tmp_path / "a.html").assert_refused("no run.json", "Did you mean")
    cli("report", runs[1], "--output", runs[1] / "run.json").assert_refused("would replace")
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1}))
    cli("report", tmp_path, "--output", tmp_path / "a.html").assert_refused("run.json is damaged")
    assert not (tmp_path / "a.html").exists()


def test_a_run_that_is_going_and_no_tensorflow(shallow, tmp_path):
    page, flags = tmp_path / "a.html", ["--steps", 10**6, "--no-xla", "--log-every", 1]
    with Job(["-m", "tfbert", "pretrain", *shallow.flags(), *flags], tmp_path) as job:
        job.wait_for_step(3)
        code = "import sys; sys.modules['tensorflow'] = None; from tfbert.cli.main import main; main(sys.argv[1:])"
        outcome = python("-c", code, "report", tmp_path, "--output", page)
        assert (outcome.code, outcome.out, outcome.err, job.process.poll()) == (0, f"{page}\n", "", None)
    assert "of 1,000,000" in page.read_text()
