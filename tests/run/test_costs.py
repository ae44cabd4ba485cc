"""What a run chooses by its cost: the batching, the shapes to compile, and whether to try the largest first."""

import json
import os

import numpy as np
import pytest

from tests.support import assert_same_weights, python, read_metrics, read_weights
from tfbert import resources
from tfbert.config import BatchSettings
from tfbert.data import Buckets, Plan
from tfbert.data.dataset import make_layout
from tfbert.modeling import BertConfig
from tfbert.run import costs, plan
from tfbert.run.costs import Costs

BASE = Costs(BertConfig(), 0.15)
SHALLOW = Costs(BertConfig(num_hidden_layers=4), 0.15)


def buckets_of(examples, **settings):
    return Buckets.for_lengths(examples.histogram, BatchSettings(**settings), 32)


def batching_of(run):
    return json.loads((run / "run.json").read_text())["settings"]["batching"]


def test_packing_is_chosen_for_mixed_lengths_in_a_run_that_is_long_enough(toy):
    examples = toy.examples()
    assert BASE.packing_pays(examples, buckets_of(examples, total_batch_size=16), 1000)
    assert not SHALLOW.packing_pays(examples, buckets_of(examples, total_batch_size=16), 2)
    assert not BASE.packing_pays(examples, buckets_of(examples, total_batch_size=1), 100_000)


def test_a_deep_model_is_compiled_for_a_short_run_too(toy):
    buckets = buckets_of(toy.examples(), total_batch_size=16)
    assert BASE.xla_pays(buckets, 2)
    assert not SHALLOW.xla_pays(buckets, 2)


@pytest.mark.usefixtures("eagerly")
def test_a_run_keeps_the_batching_that_it_chose_and_obeys_one_that_is_given(cli, shallow, tmp_path, monkeypatch):
    command = ["pretrain", *shallow.flags(), "--steps", 2, "--total-batch-size", 8, "--checkpoint-every", 1]

    def run(name, *flags, pays=True):
        monkeypatch.setattr(Costs, "packing_pays", lambda *_: pays)
        outcome = cli(*command, *flags, "--output", tmp_path / name)
        assert outcome.code == 0, outcome.err
        return batching_of(tmp_path / name)

    assert run("told", "--batching", "bucket") == run("counted", "--num-buckets", 2) == "bucket"
    assert run("chosen") == run("packed", "--batching", "pack") == "pack"
    assert run("short", pays=False) == "bucket"
    expected = {"chosen": read_weights(tmp_path / "packed"), "short": read_weights(tmp_path / "told")}
    for name, pays in (("chosen", False), ("short", True)):  # As if another version would choose otherwise.
        (tmp_path / name / "model").rename(tmp_path / f"{name}-model")
        (tmp_path / name / "checkpoints/step-00000002").rename(tmp_path / f"{name}-checkpoint")
        run(name, pays=pays)
        assert_same_weights(read_weights(tmp_path / name), expected[name], 0)
    cli(*command, "--batching", "bucket", "--output", tmp_path / "chosen").assert_refused("--batching was pack")


@pytest.mark.parametrize("batching", ["bucket", "random", "pack"])
def test_dearer_shapes_are_fewer_and_hold_the_same_examples(toy, batching):
    examples = toy.examples()
    buckets = buckets_of(examples, total_batch_size=4, batching=batching)
    layouts = [make_layout(examples, buckets, 1, 1, 0, price) for price in (0, 3, 1e9)]
    assert layouts[0].shapes > layouts[1].shapes > layouts[2].shapes == 1
    for batch, _ in zip(Plan(examples.lengths, buckets, 0).batches(), range(30), strict=False):
        shares = [layout.share(batch, 0) for layout in layouts]
        tokens = [sorted(share["input_ids"][share["attention_mask"] > 0]) for share in shares]
        assert tokens[0] == tokens[1] == tokens[2]
    assert layouts[0].padding_fraction() < layouts[2].padding_fraction()


def test_only_a_step_with_room_to_spare_plainly_fits(monkeypatch):
    blank = {"input_ids": np.zeros((1, 32, 128)), "masked_lm_positions": np.zeros((1, 32, 20))}
    monkeypatch.setattr(resources, "free_memory", lambda: 20e9)
    assert BASE.plainly_fits(blank, 110e6, ranks_on_host=1)
    assert not BASE.plainly_fits(blank, 110e6, ranks_on_host=4)
    assert not BASE.plainly_fits(blank | {"input_ids": np.zeros((1, 32, 512))}, 110e6, ranks_on_host=1)


def test_a_gpus_micro_batch_grows_with_its_memory_and_shrinks_with_the_model():
    large = Costs(BertConfig.preset("large", 30522), 0.15)
    assert [BASE.positions_within(gigabytes * 2**30, 128) for gigabytes in (1, 16, 80)] == [128, 8192, 32_768]
    assert [large.positions_within(gigabytes * 2**30, 512) for gigabytes in (16, 80)] == [512, 16_384]


@pytest.mark.usefixtures("eagerly")
def test_accumulate_auto_goes_by_a_gpus_memory_unless_it_is_told(cli, shallow, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "gpu_memory", lambda _: 2**20)
    command = ["pretrain", *shallow.flags(), "--steps", 1, "--batching", "pad", "--total-batch-size", 8]
    command += ["--accumulate", "auto"]
    assert "x 2 micro-batch" in cli(*command, "--output", tmp_path / "a").err
    assert "x 1 micro-batch" in cli(*command, "--micro-batch-tokens", 4096, "--output", tmp_path / "b").err


@pytest.mark.slow
def test_a_short_compiled_run_merges_buckets_and_rehearses_only_if_memory_is_short(cli, shallow, tmp_path, monkeypatch):
    command = ["pretrain", *shallow.flags(), "--steps", 6, "--total-batch-size", 4, "--log-every", 1]
    command += ["--batching", "bucket"]
    assert cli(*command, "--no-xla", "--output", tmp_path / "plain").code == 0
    monkeypatch.setattr(costs, "_FEWEST_SHAPES", 0)
    assert "largest shape" not in cli(*command, "--output", tmp_path / "roomy").err
    shapes = {name: sum(line["new_shapes"] for line in read_metrics(tmp_path / name)) for name in ("plain", "roomy")}
    assert shapes["plain"] > shapes["roomy"] == 1
    assert_same_weights(read_weights(tmp_path / "roomy"), read_weights(tmp_path / "plain"), 1e-5)
    monkeypatch.setattr(resources, "free_memory", lambda: 1000)
    assert "largest shape" in cli(*command, "--steps", 1, "--output", tmp_path / "tight").err


FROM_PYTHON = """
import os, sys, tensorflow, tfbert
tfbert.pretrain(xla=True, **{flag[2:].replace("-", "_"): value for flag, value in zip(sys.argv[1::2], sys.argv[2::2])})
assert "cache" not in os.environ["TF_XLA_FLAGS"]
"""


@pytest.mark.slow
def test_a_second_start_finds_all_in_the_compile_cache_and_replaces_what_is_damaged(shallow, tmp_path):
    cache = tmp_path / 'a "cache" \\ here'
    flags = ["--steps", 2, "--num-buckets", 1, "--cache-dir", cache]

    def run(name, *program):
        outcome = python(*program, *shallow.flags(), *flags, "--output", tmp_path / name)
        assert outcome.code == 0, outcome.err
        return {entry: entry.stat().st_mtime_ns for entry in cache.glob("xla/*/*.pb")}

    first = run("first", "-m", "tfbert", "pretrain", "--xla")  # It also prepares the data, which the second does not.
    cut, changed, *sound = first
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    changed.write_bytes(changed.read_bytes()[:-200] + bytes(200))
    for entry in (cut, changed):
        os.utime(entry, ns=(0, first[entry] - 10**12))  # From before any start that could have checked it.
        first[entry] = entry.stat().st_mtime_ns
    for entry in (cut, sound[0]):
        entry.with_suffix(".sha256").unlink()  # As after a kill.
    second = run("second", "-c", FROM_PYTHON)
    assert second.keys() == first.keys()
    assert [entry for entry in first if second[entry] == first[entry]] == sound != []
    assert_same_weights(read_weights(tmp_path / "second"), read_weights(tmp_path / "first"), 0)
