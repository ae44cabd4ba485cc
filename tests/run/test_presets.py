"""The named models, and the settings that they get."""

import json

import numpy as np
import pytest
import tensorflow as tf

from tests.support import VOCABULARY, assert_same_weights, read_metrics, read_weights
from tests.tasks.test_every_family import back_to_step
from tfbert.config import PRESETS
from tfbert.modeling import ModelFolder
from tfbert.modeling.families import modernbert, preset_config
from tfbert.tasks import Pretraining

pytestmark = pytest.mark.usefixtures("eagerly")


def defaults_of(**given):
    return Pretraining().defaults_for(given)


def settings_of(run):
    return json.loads((run / "run.json").read_text())["settings"]


@pytest.fixture
def pretrain(cli, toy, tmp_path):
    def run(flags, output="run"):
        data = ["--train", toy.train, "--vocab", toy.vocab, "--max-length", 32]
        return cli("pretrain", *data, *flags.split(), "--output", tmp_path / output)

    return run


@pytest.mark.parametrize("size", ["tiny", "mini", "small", "medium", "base", "large"])
def test_a_modern_preset_has_the_depth_and_width_of_berts(size):
    old, new = preset_config(size, 100), preset_config(f"modern-{size}", 100)
    assert (old.model_type, new.model_type) == ("bert", "modernbert")
    assert (new.num_hidden_layers, new.hidden_size) == (old.num_hidden_layers, old.hidden_size)
    assert not any(value for name, value in vars(new).items() if name.endswith("_bias"))


def test_lamb_stays_the_default_for_bert_and_for_very_large_batches():
    assert {name: defaults_of(model=name)["optimizer"] for name in PRESETS} == {
        name: "muon" if name.startswith("modern-") else "lamb" for name in PRESETS
    }
    for model in ("base", "modern-base"):
        found = defaults_of(model=model, total_batch_size=65536)
        assert (found["optimizer"], found["learning_rate"], "max_trust_ratio" in found) == ("lamb", 6e-3, False)


@pytest.mark.parametrize("optimizer", ["lamb", "adamw", "muon"])
def test_wider_models_get_lower_rates_and_none_a_larger_batch_than_before(optimizer):
    found = [defaults_of(model=size, optimizer=optimizer) for size in ("tiny", "mini", "small", "base", "large")]
    assert (np.diff([defaults["learning_rate"] for defaults in found]) < 0).all()
    assert max(defaults["total_batch_size"] for defaults in found) == 32


@pytest.mark.parametrize("max_length", [8, 128, 8192])
def test_a_modern_presets_batch_grows_with_it_in_micro_batches_and_stays_one_for_muon(max_length):
    found = [defaults_of(model=name, max_length=max_length) for name in PRESETS if name.startswith("modern-")]
    sizes = [defaults["total_batch_size"] for defaults in found]
    assert sizes == sorted(sizes)
    assert {(defaults["optimizer"], defaults["accumulate"]) for defaults in found} == {("muon", "auto")}


def test_a_flag_that_is_given_keeps_its_meaning():
    assert defaults_of(model="config.json") == {}
    with_a_rate = defaults_of(model="tiny", learning_rate=1e-3)
    assert (with_a_rate["schedule"], with_a_rate["mask_prob"], "max_trust_ratio" in with_a_rate) == ("wsd", 0.4, False)
    assert "eval_mask_prob" not in defaults_of(model="modern-tiny", mask_prob=0.2)
    assert "max_trust_ratio" not in defaults_of(model="modern-tiny", optimizer="lamb", learning_rate=1e-3)
    usual, unclipped = defaults_of(model="tiny"), defaults_of(model="tiny", lamb_variant="addons")
    assert (usual["init"], unclipped["init"]) == ("local", "bert")
    assert unclipped["learning_rate"] < usual["learning_rate"]
    assert defaults_of(model="tiny", decay_power=0.5)["schedule"] == "linear"


def test_a_run_says_which_settings_it_got_and_resumes_with_them(pretrain, tmp_path, monkeypatch):
    flags, run = (
        "--model modern-tiny --steps 3 --checkpoint-every 1 --keep-checkpoints 3 --dropout 0.1",
        tmp_path / "run",
    )
    outcome = pretrain(flags)
    assert (outcome.code, "--optimizer muon" in outcome.err, "--dropout" in outcome.err) == (0, True, False)
    assert [settings_of(run)[name] for name in ("dropout", "init", "nsp")] == [0.1, "local", False]
    finished = read_weights(run)
    back_to_step(run, 2)
    monkeypatch.setattr("tfbert.config.defaults._PRESET_RECIPE", {"mask_prob": 0.9})
    assert "Resuming after step 2." in pretrain(flags).err
    assert_same_weights(read_weights(run), finished, 0)


def test_a_run_from_before_the_presets_had_settings_resumes_without_them(pretrain, tmp_path, monkeypatch):
    flags, run = "--model tiny --steps 2 --checkpoint-every 1", tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(Pretraining, "defaults_for", lambda *_: {})
        assert pretrain(flags).code == 0
    finished = read_weights(run)
    back_to_step(run, 1)
    assert "Resuming after step 1." in pretrain(flags).err
    assert_same_weights(read_weights(run), finished, 0)
    assert [settings_of(run)[name] for name in ("learning_rate", "total_batch_size", "init")] == [1e-3, 32, "bert"]


def test_buckets_shows_the_batches_that_training_would_have(cli, toy):
    flags = ["--train", toy.train, "--vocab", toy.vocab, "--model", "tiny", "--json"]
    assert set(cli("buckets", *flags).json_lines()[0]["batch_sizes"]) == {defaults_of(model="tiny")["total_batch_size"]}


def test_held_out_scores_stay_on_15_percent_of_the_tokens(cli, pretrain, toy, tmp_path):
    [scores] = pretrain(f"--model modern-tiny --steps 1 --eval {toy.held_out}").json_lines()

    def labels(*flags):
        return cli("evaluate", tmp_path / "run", "--eval", toy.held_out, *flags).json_lines()[0]["mlm_labels"]

    assert scores["mlm_labels"] == labels() == labels("--mask-prob", 0.15) < labels("--mask-prob", 0.3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model modern-tyni", "modern-tiny"),
        ("--model modern-tiny --max-trust-ratio 1", "--muon-fallback lamb"),
        ("--model tiny --muon-momentum 0.5", "is for --optimizer muon"),
        ("--model tiny --schedule cosine --decay-ratio 0.5", "is for --schedule wsd"),
        ("--model tiny --warmup-steps 1 --warmup-ratio 0.5", "not both"),
        ("--model tiny --warmup-steps 9 --steps 8", "only 8 steps"),
        ("--model tiny --mask-prob 0.2 --final-mask-prob 0.3", "at most --mask-prob"),
    ],
)
def test_flags_that_do_not_fit_together_are_refused(pretrain, flags, words):
    pretrain(flags).assert_refused(words)


def test_with_init_local_each_head_of_modernbert_begins_at_its_own_neighbour(monkeypatch):
    encoder, seen = modernbert.ModernBertEncoder(preset_config("modern-mini", 500)), []
    modernbert.initialize_locally(encoder)
    attend = modernbert.attend
    monkeypatch.setattr(modernbert, "attend", lambda *inputs: seen.append(inputs[:2]) or attend(*inputs))
    encoder({"input_ids": tf.constant(np.random.default_rng(0).integers(500, size=(1, 100)))})
    assert len(seen) == 4
    for query, key in seen:
        scores = np.einsum("qhf,khf->hqk", *(x.numpy().reshape(100, 4, 64) for x in (query, key)))
        by_offset = [np.diagonal(scores, offset, 1, 2).mean(1) for offset in range(-20, 21)]
        assert (np.argmax(by_offset, 0) - 20).tolist() == [1, -1, 2, -2]


@pytest.mark.peer
def test_transformers_loads_a_modern_preset_with_its_tokenizer(cli, pretrain, tmp_path):
    transformers = pytest.importorskip("transformers")
    assert pretrain("--model modern-tiny --steps 3").code == 0
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": (text := "ba be [MASK] bo bu.")}))
    [ours] = cli("predict", tmp_path / "run", "--input", tmp_path / "in.jsonl").json_lines()
    fill_mask = transformers.pipeline("fill-mask", str(tmp_path / "run/model"), top_k=len(ours["tokens"]))
    assert fill_mask.tokenizer("BÁ bexy", "bi").data == {
        "input_ids": [2, 7, 8, 67, 68, 3, 9, 3],
        "attention_mask": [1] * 8,
    }
    assert ModelFolder(tmp_path / "run/model").vocabulary() == VOCABULARY
    assert type(fill_mask.model).__name__ == "ModernBertForMaskedLM"
    assert [VOCABULARY.tokens[guess["token"]] for guess in fill_mask(text)] == ours["tokens"]
    assert [guess["score"] for guess in fill_mask(text)] == pytest.approx(ours["scores"], rel=1e-4)


def test_a_run_that_stays_at_word_frequencies_says_so_and_one_that_learns_does_not(pretrain, tmp_path):
    stalled = pretrain("--model tiny --learning-rate 1e-3 --steps 10", "stalled")
    assert (stalled.code, "word frequencies" in stalled.err, "leave out --learning-rate" in stalled.err) == (0, 1, 1)
    learnt = pretrain("--model modern-tiny --steps 40")
    assert (learnt.code, "word frequencies" in learnt.err) == (0, False)
    assert read_metrics(tmp_path / "run")[-1]["loss"] < 3
