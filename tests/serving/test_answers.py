"""An export against `tfbert predict`, and that against plain Python."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfbert
from tests.labelled import write_lines
from tests.serving import client, reference
from tests.support import BERT_TINY, CONFIG, VOCABULARY, assert_alike, published, python, read_lines
from tfbert.commands.models import open_served
from tfbert.config import ExportSettings
from tfbert.modeling import save_model
from tfbert.scoring.entities import find_entities
from tfbert.serving import chunks
from tfbert.serving.signatures import make_signatures
from tfbert.serving.texts import Strings
from tfbert.tasks import QuestionAnswering, Tag
from tfbert.tasks.tag.pipeline import TagPipeline
from tfbert.text.framing import Runs, frame

TASKS = ["classify", "regress", "tag", "qa", "fill-mask"]
INPUTS = ("text", "text_pair", "question", "context")
ODD = ["", " ", "\0", "\ufeffbax be", "😀 bax be 漢字", "[SEP] [CLS]", "[MASK]", "x" * 300]


def records_for(task, labelled):
    if task == "fill-mask":
        texts = [record["text"].replace("bax", "[MASK]") for record in read_lines(labelled["tag"].held_out)]
        return [{"text": text} for text in [*texts, "no mask", " ".join(texts[:9]), *ODD]]
    records = [{name: row[name] for name in INPUTS if name in row} for row in read_lines(labelled[task].held_out)]
    long = {name: " ".join(record[name] for record in records[:9]) for name in records[0]}
    return [*records, long, *(records[0] | {name: text} for name in records[0] for text in ODD)]


def assert_answers_as_predict(cli, tmp_path, cases):
    """`cases` has (model, its SavedModel, records). Returns the answers."""
    moved = [shutil.copytree(version, tmp_path / f"moved-{index}") for index, (_, version, _) in enumerate(cases)]
    jobs = [[str(folder), records] for folder, (*_, records) in zip(moved, cases, strict=True)]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    answers = python("-I", client.__file__, tmp_path / "jobs.json").json_lines()
    for found, (model, _, records) in zip(answers, cases, strict=True):
        assert_alike(found, cli("predict", model, "--input", write_lines(tmp_path / "in.jsonl", records)).json_lines())
    return answers


def test_pitfall_21_every_export_answers_as_predict_when_moved_and_without_tfbert(
    cli, labelled, models, exported, tmp_path
):
    cases = [(models(task), exported(task), records_for(task, labelled)) for task in TASKS]
    answers = dict(zip(TASKS, assert_answers_as_predict(cli, tmp_path, cases), strict=True))
    assert {row["answer"] for row in answers["qa"]} >= {"", "BÁ be"}
    assert {len(row["entities"]) for row in answers["tag"]} > {0, 1}
    assert [task for task in TASKS if not any(row["truncated"] for row in answers[task])] == ["tag"]


@pytest.mark.parametrize("task", ["classify", "regress", "tag", "qa"])
def test_predictions_are_those_of_plain_python(cli, labelled, models, tmp_path, task):
    records, served = records_for(task, labelled)[30:], open_served(str(models(task)), {}, ExportSettings())
    flags = ["--n-best", 3] if task == "qa" else []
    found = cli("predict", models(task), "--input", write_lines(tmp_path / "in.jsonl", records), *flags).json_lines()
    assert_alike(found, [reference.predict(served, record) for record in records])


@pytest.mark.slow
@pytest.mark.parametrize("task", [QuestionAnswering, Tag], ids=["qa", "tag"])
def test_signatures_answer_as_predict_on_real_text(real_data, tmp_path, task):
    """An export has a tokenizer of its own. The heads are untrained, and so point everywhere."""
    start = published(BERT_TINY)
    architecture = task.layout(start.family).architecture
    head = task.head_type(architectures=[architecture], labels=("O", "B-x", "I-x"), max_length=128)
    start.load_into(model := task().with_head(head).model(start.config))
    save_model(tmp_path, model, start.config, start.vocabulary())
    records = [
        {"question": paragraph["qas"][0]["question"], "context": paragraph["context"], "text": paragraph["context"]}
        for language in ("en", "de", "zh", "th")
        for article in json.loads((real_data / f"xquad/xquad.{language}.json").read_text())["data"][:16]
        for paragraph in article["paragraphs"][:1]
    ]
    signature = make_signatures(open_served(str(tmp_path), {}, ExportSettings()))["serving_default"]
    served = [*map(client.as_predicted, client.query(signature, records))]
    assert_alike(served, tfbert.load(tmp_path).predict(records, batch_size=64))
    spans = [
        (span, row["text"])
        for found, row in zip(served, records, strict=True)
        for span in found.get("entities", [found])
    ]
    assert len(spans) >= len(records)
    assert all(span.get("answer", span.get("text")) == text[span["start"] : span["end"]] != "" for span, text in spans)


@pytest.mark.parametrize("task", TASKS)
def test_awkward_texts_have_defined_answers_and_spoil_no_others(labelled, loaded, task):
    model = loaded(task)
    good, repeated = records_for(task, labelled)[:3], " ".join(map(str, range(1000))) + " [MASK] bax be"
    broken = b"\xff\xe2\x82 [MASK] B\xc3\x81 be \xed\xa0\x80 bax be\xf0\x9f"
    for signature in (model.signatures["serving_default"], model.signatures["embed"]):
        names = list(signature.structured_input_signature[1])
        good = [{"text": "bi"} | record for record in good]
        odd = [good[0] | {name: text} for name in names for text in (broken, "é bax be " * 2_000_000, repeated, "")]
        repaired = [
            {name: text.decode(errors="replace") if text is broken else text[:2000] for name, text in record.items()}
            for record in odd
        ]
        together = client.query(signature, [*odd, *good])
        alone = client.query(signature, [*repaired, *good], batch_size=1)
        assert [row["truncated"] for row in together[1:3]] == [True, True]
        # A repeated text ties with itself, so which of its equal spans wins is left open.
        for index in set(range(len(together))) - ({5} if "context" in names else set()):
            uncut = ({**rows[index], "truncated": False} for rows in (together, alone))
            assert_alike(*map(client.as_predicted, uncut))
        nothing = signature(**{name: tf.constant([], tf.string) for name in names})
        assert {len(values) for values in nothing.values()} == {0}


def test_truncation_is_reported_and_unequal_inputs_are_refused(loaded):
    model = loaded("regress")
    serve = model.signatures["serving_default"]
    found = serve(text=tf.constant(["ba " * 20, "ba " * 20]), text_pair=tf.constant(["be " * 9, "be " * 10]))
    assert found["truncated"].numpy().tolist() == [False, True]
    with pytest.raises(tf.errors.InvalidArgumentError, match="equally many"):
        serve(text=tf.constant(["ba", "be"]), text_pair=tf.constant(["bi"]))


def test_rows_are_padded_to_their_own_chunk_and_come_back_in_order(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_POSITIONS", 24)
    ids = Runs.of(tf.ragged.constant([[7] * length for length in (1, 10, 0, 4, 9, 2)]))

    def measure(chunk):
        lengths = tf.reduce_sum(chunk["attention_mask"], 1)
        return {"length": lengths, "width": 0 * lengths + tf.shape(chunk["input_ids"])[1]}

    found = chunks.in_chunks(measure, frame(VOCABULARY.template, ids))
    assert found["length"].numpy().tolist() == [3, 12, 2, 6, 11, 4]
    assert found["width"].numpy().tolist() == [6, 12, 6, 6, 12, 6]


TAGS = ["O", "NOUN", "B-NOUN", "I-NOUN", *(f"{place}-{label}" for place in "BIESLU" for label in "xy")]


@given(st.lists(st.lists(st.sampled_from(TAGS), min_size=1, max_size=12), min_size=1, max_size=3))
def test_entities_are_grouped_as_in_scoring(sentences):
    tags = tf.constant([TAGS.index(tag) for sentence in sentences for tag in sentence])
    begins, inside = TagPipeline(TAGS, 0)._group(tags, tf.repeat(tf.range(len(sentences)), [*map(len, sentences)]))
    words = [(word, find_entities(sentence)) for sentence in sentences for word in range(len(sentence))]
    assert begins.numpy().tolist() == [any(word == e.first for e in found) for word, found in words]
    assert inside.numpy().tolist() == [any(e.first <= word <= e.last for e in found) for word, found in words]


@given(st.lists(st.lists(st.binary(max_size=3) | st.text(max_size=2).map(str.encode)).map(b"".join), min_size=1))
def test_characters_are_counted_as_python_counts_them(strings):
    texts = Strings(tf.constant(np.array(strings, object)), limit=5)
    expected = [string.decode(errors="replace") for string in strings]
    assert texts.cut.numpy().tolist() == [len(text) > 5 for text in expected]
    ends = tf.constant([[len(text[:5])] for text in expected])
    found = texts.substrings(0 * ends, ends)[:, 0]
    assert [text.decode() for text in found.numpy()] == [text[:5] for text in expected]


def test_a_model_with_a_head_embeds_as_its_encoder(cli, labelled, models, loaded, tmp_path):
    served = open_served(str(models("classify")), {}, ExportSettings())
    save_model(tmp_path, served.encoder, CONFIG, VOCABULARY)
    expected = np.mean(served.encoder({"input_ids": np.array([[VOCABULARY.cls_id, 7, 8, VOCABULARY.sep_id]])}), 1)
    several = shutil.copytree(models("classify") / "model", tmp_path / "several") / "config.json"
    several.write_text(several.read_text().replace("single_label", "multi_label"))
    lines = write_lines(tmp_path / "in.jsonl", [{"text": "ba be"}, {"text": "bo " * 20}])
    for model in (tmp_path, several.parent):
        found = cli("predict", model, "--embed", "--input", lines).json_lines()
        np.testing.assert_allclose([found[0]["embedding"]], expected, atol=1e-5)
    model = loaded("classify")
    np.testing.assert_allclose(model.signatures["embed"](text=tf.constant(["ba be"]))["embedding"], expected, atol=1e-5)
