import json
from pathlib import Path

import pytest

from tests.support import toy_text
from tfbert.run.resolve import with_defaults


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--steps 5 --epochs 1", ["not both"]),
        ("--total-batch-size 0", ["--total-batch-size", "at least 1"]),
        ("--learning-rate nan", ["finite"]),
        ("--learning-rat 1", ["--learning-rate"]),
        ("--max-length 49", ["48 positions"]),
        ("--model tinny", ["Did you mean 'tiny'"]),
        ("--init-from other", ["leave out --model"]),
        ("--eval absent.txt", ["absent.txt"]),
        ("--vocab absent.txt", ["absent.txt"]),
        ("--train . --output runs/inside", ["--output", "would be read as data"]),
        ("--config absent.yaml", ["absent.yaml"]),
    ],
)
def test_a_mistake_gets_one_message(cli, toy, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text("text")
    cli("pretrain", *toy.flags(), "--output", tmp_path, *flags.split()).assert_refused(*words)


def test_pitfall_15_a_vocabulary_larger_than_vocab_size_is_refused_at_the_start(cli, toy, tmp_path):
    (tmp_path / "small.json").write_text(json.dumps(json.loads(toy.config.read_text()) | {"vocab_size": 50}))
    outcome = cli("pretrain", *toy.flags(), "--model", tmp_path / "small.json", "--output", tmp_path / "run")
    outcome.assert_refused("69 tokens", "vocab_size", "50")


def test_a_config_without_a_shape_does_not_quietly_become_bert_base(cli, toy, tmp_path):
    (tmp_path / "odd.json").write_text('{"num_layers": 4}')
    outcome = cli("pretrain", *toy.flags(), "--model", tmp_path / "odd.json", "--output", tmp_path / "run")
    outcome.assert_refused("odd.json lacks", "num_hidden_layers")


def test_a_misspelt_key_of_a_models_config_is_refused_and_a_foreign_one_is_not(cli, toy, tmp_path):
    content = json.loads(toy.config.read_text()) | {"classifier_dropout": None, "pooler_fc_size": 8, "use_cache": True}
    command = ["buckets", *toy.flags(), "--model", path := tmp_path / "config.json"]
    del content["hidden_dropout_prob"]
    path.write_text(json.dumps(content), "utf-16")
    assert cli(*command).code == 0
    path.write_text(json.dumps(content | {"hidden_dropout_prb": 0}))
    cli(*command).assert_refused("'hidden_dropout_prb'", "Did you mean 'hidden_dropout_prob'")


def test_vocab_prepare_and_buckets_take_files_as_the_shell_expands_them(cli, tmp_path):
    paths, vocab = [tmp_path / f"{name}.txt" for name in "abc"], tmp_path / "out/vocab.txt"
    for seed, path in enumerate(paths):
        path.write_text(toy_text(20, seed))
    assert cli("vocab", "--train", *paths, "--size", 90, "--output", vocab).code == 0
    assert len(vocab.read_text().splitlines()) == 90
    cli("vocab", "--train", *paths, "--size", 90, "--output", paths[0]).assert_refused("would be read as data")

    prepared = cli("prepare", "--train", *paths, "--vocab", vocab)
    assert "60 documents" in prepared.err
    assert (Path(prepared.out.strip()) / "store.json").exists()
    shown = cli("buckets", "--train", tmp_path / "*.txt", "--vocab", vocab, "--total-batch-size", 4)
    assert "Preparing" not in shown.err
    [bucketed], [padded] = (
        cli("buckets", "--train", *paths, "--vocab", vocab, "--total-batch-size", 4, "--json", *more).json_lines()
        for more in ([], ["--batching", "pad"])
    )
    assert [int(line.split()[0]) for line in shown.out.splitlines()[1:-1]] == bucketed["keys"]
    assert f"{bucketed['padding_fraction']:.1%} is padding" in shown.out
    assert (padded["keys"], padded["counts"]) == ([128], [sum(bucketed["counts"])])
    assert bucketed["padding_fraction"] < 0.25 < padded["padding_fraction"]


@pytest.fixture
def settings_from(cli, tmp_path, monkeypatch):
    def run(text, *flags):
        seen = []
        monkeypatch.setattr("tfbert.commands.train.check_run", lambda _: None)
        monkeypatch.setattr(
            "tfbert.run.train.train_on_ranks", lambda task, request, _: seen.append(with_defaults(task, request, {}))
        )
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        outcome = cli("pretrain", "--config", tmp_path / "config.yaml", *flags)
        return seen[0] if seen else outcome

    return run


def test_a_config_holds_flags_and_a_flag_wins(settings_from):
    text = "train: [a, b]\neval: c\nmodel: tiny\nvocab: v\noutput: 007\nlearning-rate: 1e-4\nmax_length: 64\n"
    text += "no-nsp: true\nepochs: 2\ndropout: null\n"
    task, settings = settings_from(text)
    assert (settings.data.train, settings.data.eval, settings.run.output) == (("a", "b"), ("c",), "007")
    assert (settings.optimizer.learning_rate, settings.run.epochs, task.settings.nsp) == (1e-4, 2, False)
    task, settings = settings_from(text, "--nsp", "--steps", 3, "--train", "d", "--init-from", "other")
    assert (task.settings.nsp, settings.run.steps, settings.run.epochs) == (True, 3, None)
    assert (settings.data.train, settings.data.max_length, settings.model.model) == (("d",), 64, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_from_windows(settings_from, encoding):
    _, settings = settings_from("init-from: m\r\noutput: café\r\nsteps: 1e6\r\nlearning-rate: 1E-4".encode(encoding))
    assert (settings.run.output, settings.run.steps, settings.optimizer.learning_rate) == ("café", 10**6, 1e-4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nlearning_rte: 1", ["line 2", "Did you mean 'learning-rate'"]),
        ("steps: 1.5", ["line 1", "steps", "integer"]),
        ("steps: [1]", ["one value"]),
        ("seed: 1\nseed: 2", ["set twice"]),
        ("- steps", ["flag: value"]),
        ("steps: [", ["not valid YAML"]),
        ("seed: 1\nLearning-Rate: 1", ["line 2", "Did you mean 'learning-rate'"]),
        ("[a]: 1", ["flag: value"]),
        pytest.param("a: " + "[" * 5000, ["nested too deeply"], id="deep"),
        pytest.param("# a\n" * 300_000, ["limit of 1,048,576 characters"], id="long"),
    ],
)
def test_a_bad_config_is_named(settings_from, text, words):
    settings_from(text).assert_refused("config.yaml", *words)
