import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tokenizers

import tfbert
from tests.families import write_start
from tests.labelled import write_lines
from tests.support import CONFIG, ROOT, VOCABULARY, assert_alike, read_metrics, read_weights
from tfbert.commands.models import open_served
from tfbert.config import ExportSettings
from tfbert.data import Store
from tfbert.modeling import BertConfig, ModelFolder, save_model
from tfbert.serving.signatures import make_signatures
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.text import Tokenizer, learn_byte_pairs

STILL = {"steps": 1, "learning_rate": 0, "max_length": 32, "total_batch_size": 4, "num_buckets": 1}
SIZE = len(VOCABULARY)


def ids_of(cli, model, text, folder):
    [found] = cli("tokenize", model, "--input", write_lines(folder / "in.jsonl", [{"text": text}])).json_lines()
    return found["ids"]


@pytest.fixture
def with_spare_rows(tmp_path):
    config = BertConfig(**vars(CONFIG) | {"vocab_size": SIZE + 2})
    save_model(tmp_path / "start", PretrainingModel(config), config, VOCABULARY)
    return tmp_path / "start"


@pytest.mark.parametrize(
    "listings",
    [
        {
            "added_tokens.json": {"zorb": SIZE, "[E1]": SIZE + 1},
            "special_tokens_map.json": {"additional_special_tokens": ["[E1]"]},
        },
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {SIZE: {"content": "zorb"}},
                "extra_special_tokens": ["[E1]"],
            }
        },
    ],
)
def test_a_folders_own_survive_fine_tuning_and_export(cli, with_spare_rows, listings, labelled, tmp_path, eagerly):
    for name, content in listings.items():
        (with_spare_rows / name).write_text(json.dumps(content))
    text, expected = "ba [E1] Zorb", [VOCABULARY.ids["ba"], SIZE + 1, SIZE]
    assert ids_of(cli, with_spare_rows, text, tmp_path) == expected
    model = tfbert.finetune(
        "classify", init_from=with_spare_rows, train=labelled["classify"].held_out, **STILL, output=tmp_path / "run"
    )
    assert ids_of(cli, model.name, text, tmp_path) == expected
    signatures = make_signatures(open_served(model.name, {}, ExportSettings()))
    ids = tf.constant([[VOCABULARY.cls_id, *expected, VOCABULARY.sep_id]])
    logits = signatures["token_ids"](input_ids=ids, attention_mask=0 * ids + 1, token_type_ids=0 * ids)["logits"]
    served = signatures["serving_default"](text=tf.constant([text]))["probabilities"]
    np.testing.assert_allclose(served, tf.nn.softmax(logits), atol=1e-6)


def test_new_rows_are_the_means_of_their_pieces(cli, with_spare_rows, toy, tmp_path, eagerly):
    (words := tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbfbaxy\r\n\r\nba\r\nBAXY\r\n be.bi \r\nqqq\r\n")
    flags = {"init_from": with_spare_rows, "train": toy.train, **STILL, "output": tmp_path / "run"}
    tfbert.pretrain(**flags, add_tokens=words)
    new = ids_of(cli, tmp_path / "run", "Baxy be.bi qqq baxyx", tmp_path)
    assert new == [SIZE, SIZE + 1, SIZE + 2, *(VOCABULARY.ids[piece] for piece in ("ba", "##x", "##y", "##x"))]
    old, weights = safetensors.numpy.load_file(with_spare_rows / "model.safetensors"), read_weights(tmp_path / "run")
    before, after = (found["bert.embeddings.word_embeddings.weight"] for found in (old, weights))
    pieces = [[VOCABULARY.ids[piece] for piece in word.split()] for word in ("ba ##x ##y", "be . bi", "[UNK]")]
    np.testing.assert_allclose(after, [*before[:SIZE], *(before[ids].mean(0) for ids in pieces)], atol=1e-7)
    assert weights["cls.predictions.bias"].shape == (SIZE + 3,)

    (with_spare_rows / "model.safetensors").unlink()
    with pytest.raises(tfbert.UserError, match="list of --add-tokens changed"):
        tfbert.pretrain(**flags)


@pytest.mark.peer
@pytest.mark.parametrize("family", ["distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta"])
def test_transformers_finds_the_new_tokens_too(cli, family, toy, tmp_path, eagerly):
    import transformers

    new, text = write_start(family, tmp_path / "new"), "ba bexyx, bexyxy 一二三"
    (words := tmp_path / "words.txt").write_text("bexyx\n一二\n")
    flags = {"model": new / "config.json", "vocab": new, "train": toy.held_out, **STILL}
    tfbert.pretrain(**flags, add_tokens=words, output=tmp_path / "run")
    ids, size = ids_of(cli, tmp_path / "run", text, tmp_path), len(ModelFolder(tmp_path / "run/model").vocabulary())
    assert [index for index in ids if index >= size - 2] == [size - 2, size - 1]
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model").encode(text, add_special_tokens=False) == ids
    )
    assert transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "run/model").config.vocab_size == size


def test_a_learnt_bpe_trains_a_model_on_text_with_its_spaces(cli, toy, tmp_path):
    flags = ["vocab", "--kind", "bpe", "--train", toy.train, "--output", vocab := tmp_path / "tokenizer.json"]
    cli(*flags, "--size", 100).assert_refused("at least 261")
    assert cli(*flags, "--size", 300).code == 0
    (corpus := tmp_path / "corpus.txt").write_text("Ba be. Bi bo。Bu\nda de.\n\nDi do.\n")
    outcome = cli("prepare", "--vocab", vocab, "--train", corpus, "--no-nsp")
    library = tokenizers.Tokenizer.from_file(str(vocab))
    tokens = Store(tmp_path / outcome.out.strip()).shard(0)["tokens"].tolist()
    assert (library.get_vocab_size(), library.decode(tokens)) == (300, "Ba be. Bi bo。Bu da de.Di do.")


@pytest.mark.peer
def test_bert_with_a_learnt_bpe_has_its_token_types_in_transformers(toy, tmp_path):
    import transformers

    vocabulary = learn_byte_pairs([toy.train.read_text()], 300)
    config = BertConfig(**vars(CONFIG) | {"vocab_size": 300})
    save_model(tmp_path, PretrainingModel(config), config, vocabulary)
    first, second = Tokenizer(vocabulary).ids(["ba be", "bi"])
    found = transformers.AutoTokenizer.from_pretrained(tmp_path)("ba be", "bi")
    assert found.token_type_ids == [0] * (len(first) + 2) + [1] * (len(second) + 1)


def test_a_released_run_goes_on_splitting_its_starting_models_added_tokens(cli, tmp_path, monkeypatch, eagerly):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())["runs"]["classify"]
    Path("words.txt").write_text("baxy\n")
    cli(*expected["command"].split(), "--add-tokens", "words.txt").assert_refused("a different run")
    Path("model/added_tokens.json").write_text(json.dumps({"ba": VOCABULARY.ids["ba"]}))
    assert "Resuming after step 3" in cli(*expected["command"].split()).err
    assert_alike([line["loss"] for line in read_metrics(Path("classify"))], expected["losses"])
