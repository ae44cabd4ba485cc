"""Runs with --mix and `phases:`."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import yaml

from tests.support import (
    VOCABULARY,
    assert_same_weights,
    horovodrun,
    python,
    read_metrics,
    read_weights,
    run_command,
    toy_text,
    without_graphs,
)
from tfbert.config.phases import make_phases

MODEL = {"model_type": "modernbert", "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
MODEL |= {"intermediate_size": 24, "mlp_dropout": 0.1}
PHASES = [
    {"steps": 3, "max-length": 12, "total-batch-size": 8, "mix": [3, 1], "global-rope-theta": 100},
    {"steps": 3, "max-length": 32, "total-batch-size": 6, "mix": "1,1", "mask-prob": 0.4, "global-rope-theta": 5000},
    {"steps": 3, "mix": [0, 1], "learning-rate": 0.003, "warmup-steps": 0},
]


def command(folder, output, phases=PHASES, **others):
    """Writes the sources and the config."""
    (folder / "large.txt").write_text(toy_text(120, 1))
    (folder / "small.txt").write_text(toy_text(30, 2))
    (folder / "model.json").write_text(json.dumps(MODEL))
    VOCABULARY.save_tokens(folder / "vocab.txt")
    config = {"learning-rate": 0.01, "warmup-steps": 2, "hold-out": 0.2, "batching": "pack", "num-buckets": 1}
    config |= {"log-every": 1, "checkpoint-every": 1, "keep-checkpoints": 20, "phases": phases} | others
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    files = ["--train", folder / "large.txt", folder / "small.txt", "--vocab", folder / "vocab.txt"]
    return [
        "pretrain",
        "--config",
        folder / "config.yaml",
        *files,
        "--model",
        folder / "model.json",
        "--output",
        output,
    ]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phases")
    with without_graphs():
        run_command(*command(folder, folder / "run"))
    return folder / "run"


def column(run, name):
    return [line.get(name) for line in read_metrics(run)]


def test_each_phase_has_its_own_batches_and_mixture(reference):
    assert column(reference, "phase") == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert column(reference, "sequences") == [8] * 3 + [6] * 6
    tokens = column(reference, "tokens")
    assert max(tokens[:3]) <= 8 * 12 < min(tokens[3:])
    by_source = np.array(column(reference, "source_tokens"))
    assert by_source.sum(1).tolist() == tokens
    shares = by_source.reshape(3, 3, 2).sum(1)[:, 0] / np.reshape(tokens, (3, 3)).sum(1)
    assert shares == pytest.approx([0.75, 0.5, 0], abs=0.08)
    assert len((reference / "starts.jsonl").read_text().splitlines()) == 1


def test_a_schedule_lasts_until_a_phase_names_another(reference):
    assert column(reference, "learning_rate") == pytest.approx([5e-3, 0.01, 0.01, 75e-4, 5e-3, 25e-4, 3e-3, 2e-3, 1e-3])


def test_each_model_has_the_rotary_base_of_its_phase(reference):
    folders = ["checkpoints/step-00000003", "checkpoints/step-00000004", "model"]
    configs = [json.loads((reference / folder / "config.json").read_text()) for folder in folders]
    assert [config["global_rope_theta"] for config in configs] == [100, 5000, 5000]
    assert "Phase 2" in (reference / "model/README.md").read_text()


@pytest.mark.usefixtures("eagerly")
def test_each_source_has_the_held_out_loss_that_evaluate_gives_it(cli, tmp_path):
    held_out = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for seed, path in enumerate(held_out, 7):
        path.write_text(toy_text(2 * seed, seed))
    run = tmp_path / "run"
    outcome = cli(*command(tmp_path, run, None, steps=2), "--mix", "1,2", "--max-length", 32, "--eval", *held_out)
    [scores] = outcome.json_lines()
    alone = [cli("evaluate", run, "--eval", path).json_lines()[0] for path in held_out]
    losses = [own["mlm_loss"] for own in alone]
    assert [scores["source_1_loss"], scores["source_2_loss"]] == pytest.approx(losses, rel=1e-5)
    assert scores["mlm_loss"] == pytest.approx(np.average(losses, weights=[own["mlm_labels"] for own in alone]))
    [together] = cli("evaluate", run, "--eval", *held_out[::-1]).json_lines()
    assert scores["mlm_loss"] == pytest.approx(together["mlm_loss"], rel=1e-5)
    assert f"The run goes through {tmp_path / 'small.txt'} " in outcome.err


@pytest.mark.usefixtures("eagerly")
def test_phases_that_change_nothing_carry_over_the_optimizer_the_rate_and_the_data(tmp_path):
    for name, phases in {"one": None, "three": [{"steps": 1}, {"steps": 2}, {}]}.items():
        flags = ["--steps", 5, "--mix", "1,0", "--max-length", 16, "--total-batch-size", 4, "--dropout", 0]
        run_command(*command(tmp_path, tmp_path / name, phases), *flags)
    assert_same_weights(read_weights(tmp_path / "three"), read_weights(tmp_path / "one"), 0)
    state = safetensors.numpy.load_file(tmp_path / "three/checkpoints/step-00000005/trainer.safetensors")
    assert state["iterations"] == 5


def test_guessing_by_frequency_knows_nothing_of_the_weights(reference):
    lines = [line for line in read_metrics(reference) if "eval_loss" in line]
    for name in ("eval_word_frequency_loss", "eval_source_1_word_frequency_loss"):
        assert lines[0][name] == pytest.approx(lines[1][name])  # Their weights and lengths differ.


def test_the_report_shows_the_phases(reference, cli, tmp_path):
    assert cli("report", reference, "--output", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text()
    for words in ("12, then 32, then 32", "3, then 3, then 3", "3, 6"):
        assert words in page


def cut_back(reference, run, step):
    """What a kill leaves once that step is saved."""
    shutil.copytree(reference, run, ignore=shutil.ignore_patterns("model", "eval.json"))
    for checkpoint in sorted(run.glob("checkpoints/*"))[step:]:
        shutil.rmtree(checkpoint)


@pytest.mark.usefixtures("eagerly")
@pytest.mark.parametrize("step", [2, 3, 5, 7, 9])
def test_it_resumes_in_each_phase_and_between_them_to_the_same_bits(reference, tmp_path, step):
    run = tmp_path / "run"
    cut_back(reference, run, step)
    run_command(*command(tmp_path, run))
    for name in ("model/model.safetensors", "eval.json"):
        assert (run / name).read_bytes() == (reference / name).read_bytes()
    for name in ("step", "loss", "source_tokens", "eval_source_2_loss"):
        assert column(run, name) == column(reference, name)


@pytest.mark.usefixtures("eagerly")
def test_a_damaged_checkpoint_leads_back_into_the_phase_before(reference, tmp_path):
    run = tmp_path / "run"
    cut_back(reference, run, 6)
    (run / "checkpoints/step-00000006/trainer.safetensors").write_bytes(b"")
    run_command(*command(tmp_path, run))
    assert_same_weights(read_weights(run), read_weights(reference), 0)


@pytest.mark.slow
def test_four_ranks_with_accumulation_give_the_weights_of_one(reference, tmp_path):
    flags = ["--accumulate", 2, "--no-xla"]
    outcome = python(*horovodrun(ranks=4), "-m", "tfbert", *command(tmp_path, tmp_path / "run"), *flags)
    assert outcome.code == 0, outcome.err
    assert column(tmp_path / "run", "source_tokens") == column(reference, "source_tokens")
    assert_same_weights(read_weights(tmp_path / "run"), read_weights(reference), 1e-5)


@pytest.mark.usefixtures("eagerly")
def test_only_the_last_phase_of_a_run_can_be_changed_and_only_in_its_length(cli, reference, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(reference, run)
    first, second, third = PHASES
    cli(*command(tmp_path, run, [first | {"mix": [2, 1]}, second, third])).assert_refused("--mix of phase 1 was 3,1")
    cli(*command(tmp_path, run, [first, second, second, third])).assert_refused("different run")
    assert cli(*command(tmp_path, run, [first, second, third | {"steps": 5}])).code == 0
    assert column(run, "step") == list(range(1, 12))


def test_prepare_builds_every_phases_stores(cli, tmp_path):
    _, *flags = command(tmp_path, tmp_path / "run")
    outcome = cli("prepare", *flags)
    assert len(outcome.out.splitlines()) == 2 * 2 * 2, outcome.err  # Lengths, sources and sides.


def test_a_phase_takes_the_runs_value_before_that_of_the_phase_before():
    of_run = {"max_length": 128, "warmup_ratio": 0.2, "train": ("a", "b"), "mix": "1,1", "steps": 9}
    listed = [{"epochs": 1, "max_length": 32, "mask_prob": 0.3, "warmup_steps": 5}, {"steps": 2, "train": ("c",)}, {}]
    _, second, third = make_phases(of_run, listed)
    assert second.given == {"max_length": 128, "mask_prob": 0.3, "warmup_steps": 5, "train": ("c",), "steps": 2}
    assert third.given == second.given | {"train": ("a", "b"), "mix": "1,1", "steps": 9}


@pytest.mark.parametrize(
    ("phases", "flags", "words"),
    [
        (None, ["--mix", "1"], "--mix has 1 weight(s), and --train 2 source(s)"),
        (None, ["--mix", "0,0"], "not all 0"),
        (None, ["--mix", "1,nan"], "such as 3,1"),
        (None, ["--mix", "3:1"], "such as 3,1"),
        (None, ["--train", "{}/small.txt"], "higher weight in --mix"),
        (None, ["--train", "{}/sm*.txt", "--mix", "1,1,1"], "is in two sources"),
        ([{"steps": 1, "mix": [1]}, {"mix": [1, 1]}], [], "In phase 1: --mix has 1 weight"),
        ([{"max-length": 16}, {"steps": 1}], [], "Give phase 1 its steps"),
        ([{"steps": 1, "optimizer": "adamw"}], [], "optimizer cannot change between phases"),
        ([{"steps": 1, "phases": []}], [], "phases cannot change"),
        ([{"steps": 1, "max-lenght": 16}], [], "max-length"),
        ({"steps": 1}, [], "phases takes a list"),
        (PHASES, ["--steps", 20], "--steps would do nothing"),
        (PHASES, ["--mix", "1,1"], "--mix would do nothing"),
        (PHASES, ["--keep-best"], "cannot be compared"),
        ([{"steps": 5}, {}], ["--steps", 5], "leaves it none"),
        ([{"steps": 1, "max-length": 9000}, {"steps": 1, "max-length": 16}], [], "8192 positions"),
        ([{"steps": 1, "train": "absent.txt"}, {"steps": 1}], [], "absent.txt"),
        (PHASES, ["--model", "tiny"], "no rotary positions"),
    ],
)
def test_a_mistake_is_told_before_any_training(cli, tmp_path, phases, flags, words):
    flags = [str(flag).format(tmp_path) for flag in flags]
    cli(*command(tmp_path, tmp_path / "run", phases), *flags).assert_refused(words)
    assert not (tmp_path / "run/metrics.jsonl").exists()
