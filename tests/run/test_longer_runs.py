"""The same command with more steps goes on."""

import json
import shutil

import pytest

from tests.run.test_train import assert_identical
from tests.runs import steps_saved
from tests.support import assert_same_weights, read_metrics, read_weights, run_command, without_graphs
from tfbert import files
from tfbert.run import train
from tfbert.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("eagerly")
WSD = [
    "--schedule",
    "wsd",
    "--decay-ratio",
    "0.4",
    "--optimizer",
    "muon",
    "--mask-prob",
    "0.5",
    "--final-mask-prob",
    "0.1",
]


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


@pytest.fixture(scope="module")
def command(shallow):
    flags = "--total-batch-size 40 --num-buckets 1 --learning-rate 1e-2 --log-every 1 --keep-checkpoints 1"
    return ["pretrain", *shallow.flags(), "--eval", shallow.held_out, *flags.split()]


@pytest.fixture(scope="module")
def runs(command, tmp_path_factory):
    """One of five steps, of which two warm up and two decay, and one of ten with as many steps of warm-up."""
    folder = tmp_path_factory.mktemp("wsd")
    with without_graphs():
        run_command(*command, *WSD, "--steps", 5, "--warmup-ratio", 0.4, "--output", folder / "short")
        run_command(*command, *WSD, "--steps", 10, "--warmup-steps", 2, "--output", folder / "long")
    return folder


@pytest.fixture
def short(runs, tmp_path):
    return shutil.copytree(runs / "short", tmp_path / "run")


@pytest.fixture
def again(cli, command, short):
    return lambda *flags: cli(*command, *WSD, "--warmup-ratio", 0.4, "--output", short, *flags)


def test_under_wsd_it_gives_the_bits_of_a_run_that_was_so_long_from_the_start(again, short, runs):
    assert steps_saved(short) == [3, 5]
    for steps, resumed in ((7, 3), (10, 4)):
        outcome = again("--steps", steps)
        assert (outcome.code, f"Resuming after step {resumed}." in outcome.err) == (0, True), outcome.err
        assert "schedule jumps" not in outcome.err
    assert_identical(short, runs / "long")
    rates = [line["learning_rate"] * 100 for line in read_metrics(short)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert steps_saved(short) == [6, 10]
    assert "`--warmup-steps`: `2`" in (short / "model/README.md").read_text()
    assert "has finished" in again("--steps", 10).err


@pytest.mark.parametrize(
    ("owner", "name"), [(RunFolder, "lengthen"), (train, "fit"), (train, "_save"), (RunFolder, "note_new_model")]
)
def test_a_kill_at_any_stage_leaves_a_finished_model_and_the_same_command_goes_on(
    again, short, runs, monkeypatch, owner, name
):
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(owner, name, kill)
        again("--steps", 10)
    assert_same_weights(read_weights(short), read_weights(runs / ("long" if name == "note_new_model" else "short")), 0)
    assert RunFolder(short).newest_model() == short / "model"
    assert RunFolder(short).finished == (name == "lengthen")
    assert again("--steps", 10).code == 0
    assert_identical(short, runs / "long")


@pytest.mark.parametrize(("steps", "same_as"), [(10, "long"), (5, "short")])
def test_a_mistyped_length_can_be_taken_back(again, short, runs, monkeypatch, steps, same_as):
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(train, "fit", kill)
        again("--steps", 100_000)
    again("--steps", 4).assert_refused("cannot get shorter")
    assert again("--steps", steps).code == 0
    assert_identical(short, runs / same_as)
    again("--steps", steps - 1).assert_refused("cannot get shorter")


def test_an_unfinished_run_can_be_made_longer_too(again, short, runs):
    shutil.rmtree(short / "model")
    assert again("--steps", 10).code == 0
    assert_identical(short, runs / "long")


def test_without_the_checkpoint_before_the_decay_it_says_so(again, short):
    (short / "checkpoints/step-00000003/model.safetensors").write_bytes(b"")
    outcome = again("--steps", 6)
    assert (outcome.code, "no checkpoint from before the decay" in outcome.err) == (0, True)
    assert "Resuming after step 5." in outcome.err


def test_what_cannot_go_on_is_refused_and_changes_nothing(again, short):
    def contents():
        return {path: files.file_digest(path) for path in short.rglob("[!.]*") if path.is_file()}

    before = contents()
    again("--steps", 4).assert_refused("cannot get shorter", "--steps was 5 and is now 4")
    again("--steps", 9, "--seed", 1).assert_refused("a different run", "--seed was 0")
    assert contents() == before
    shutil.rmtree(short / "checkpoints")
    again("--steps", 9).assert_refused("no sound checkpoint", "--init-from")
    assert RunFolder(short).finished


def test_another_schedule_goes_on_from_its_end_at_the_longer_runs_rate(cli, command, tmp_path):
    flags = [*command, "--warmup-ratio", 0, "--output", tmp_path]
    assert cli(*flags).code == 0
    epoch, first = read_metrics(tmp_path)[-1]["step"], read_metrics(tmp_path)
    without_eval = [word for index, word in enumerate(flags) if "--eval" not in (word, flags[index - 1])]
    outcome = cli(*without_eval, "--epochs", 2)
    assert (outcome.code, "With --schedule wsd" in outcome.err) == (0, True), outcome.err
    assert read_metrics(tmp_path)[:epoch] == first
    later = [line["learning_rate"] for line in read_metrics(tmp_path)[epoch:]]
    assert later == pytest.approx([1e-2 * (1 - done / (2 * epoch)) for done in range(epoch, 2 * epoch)])
    assert json.loads((tmp_path / "run.json").read_text())["total_steps"] == 2 * epoch
    assert not (tmp_path / "eval.json").exists(), "those scores were the shorter run's"


def test_another_schedule_does_not_go_back_to_a_checkpoint_of_its_warm_up(cli, command, tmp_path):
    flags = [*command, "--warmup-steps", 1, "--checkpoint-every", 1, "--keep-checkpoints", 9, "--output", tmp_path]
    assert cli(*flags, "--steps", 3).code == 0
    assert "Resuming after step 3." in cli(*flags, "--steps", 4).err
    assert steps_saved(tmp_path) == [1, 2, 3, 4]


@pytest.mark.parametrize(("masks", "warns"), [([], False), (["--final-mask-prob", 0.1], True)])
def test_at_a_constant_rate_only_falling_masks_make_it_another_run(cli, command, tmp_path, masks, warns):
    flags = [*command, "--decay-power", 0, *masks, "--output", tmp_path]
    assert cli(*flags, "--steps", 2).code == 0
    outcome = cli(*flags, "--steps", 3)
    assert (outcome.code, "schedule jumps" in outcome.err) == (0, warns)


def test_a_run_that_ran_out_of_patience_is_not_made_longer(cli, command, tmp_path):
    flags = [*command, "--learning-rate", 0, "--patience", 1, "--eval-every", 1, "--output", tmp_path]
    assert "Stopping early" in cli(*flags, "--steps", 4).err
    cli(*flags, "--steps", 8).assert_refused("ran out of --patience")


def test_a_run_from_before_the_schedules_does_not_take_one_on(cli, command, tmp_path):
    assert cli(*command, "--steps", 1, "--output", tmp_path).code == 0
    record = json.loads((tmp_path / "run.json").read_text())
    del record["identity"]["--schedule"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    cli(*command, "--steps", 2, "--schedule", "cosine", "--output", tmp_path).assert_refused("--schedule was linear")


def test_falling_masks_need_a_decay(cli, command, tmp_path):
    outcome = cli(*command, "--final-mask-prob", 0.1, "--schedule", "wsd", "--decay-ratio", 0, "--output", tmp_path)
    outcome.assert_refused("--final-mask-prob", "no decay")
