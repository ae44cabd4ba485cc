"""What a run folder holds, also while a job is writing it."""

import contextlib
import json

import pytest

from tests.support import read_metrics


def _whole_lines(run):
    with contextlib.suppress(FileNotFoundError):
        return (run / "metrics.jsonl").read_bytes().split(b"\n")[:-1]
    return []


def steps_logged(run):
    """For a run with --log-every 1."""
    return len(_whole_lines(run))


def workers_logged(run):
    return [json.loads(line)["workers"] for line in _whole_lines(run)]


def steps_saved(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def assert_follows(run, reference, tolerance=1e-4):
    """Each step so far is there once, with the reference's batch, rate and loss."""
    lines, expected = read_metrics(run), read_metrics(reference)
    assert lines
    for ours, theirs in zip(lines, expected[: len(lines)], strict=True):
        for name in ("step", "tokens", "sequences", "learning_rate"):
            assert ours[name] == theirs[name]
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0, abs=tolerance)
    largest = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(lines, expected, strict=False))
    print(f"{len(lines)} steps, with losses within {largest:.1e}")
