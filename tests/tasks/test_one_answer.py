"""One answer, everywhere: for each task and each kind of tokenizer, on long, punctuated, Chinese and emoji text.

The run's score, `evaluate`, a score worked out here from `predict`, the SavedModel and the model folder in transformers
or sentence-transformers all agree. The models are trained briefly, so that their mistakes must agree too.
"""

import collections
import dataclasses
import json
import random
import re
import string

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics

import tfbert
from tests.families import write_start
from tests.labelled import write_lines
from tests.serving import client
from tests.support import CONFIG, VOCABULARY, WORDS, assert_alike, without_graphs
from tfbert.serving import saved_model
from tfbert.text import Normalization, Vocabulary, learn_byte_pairs

pytestmark = pytest.mark.peer
POSITIONS = 160
NAMES = {"ba": "x", "be-bix": "x", "北京": "y"}
CHINESE, SIGNS = "我们去了很好北京", "()-!?，。"


def filler(draw, count):
    pieces = [f"{word}{draw.choice(['', 'x'])} " for word in WORDS[5:15]]
    return "".join(draw.choices([*pieces, "我们", "去了", "很好。", "😀 ", "(da), ", "do!? "], k=count))


def around(draw, name, number):
    """A text with the name in it, and where. In every eighth it comes late, and every sixteenth is too long to fit."""
    before = filler(draw, {0: 200, 8: 45}.get(number % 16, draw.randint(0, 4))) + draw.choice(["(", "，", " "])
    after = draw.choice([") ", "。", " ", "! "]) + filler(draw, 1) + " ".join(WORDS[5 + n] for n in divmod(number, 12))
    return before + name + after, len(before)


def classify(draw, number):
    name = draw.choice([*NAMES])
    return {"text": around(draw, name, number)[0], "label": NAMES[name]}


def several(draw, number):
    names = draw.sample([*NAMES], draw.randint(0, 2))
    return {"text": around(draw, " ".join(names), number)[0], "labels": names}


def tag(draw, number):
    text, start = around(draw, name := draw.choice([*NAMES]), number)
    return {"text": text, "spans": [[start, start + len(name), NAMES[name]]]}


def qa(draw, number):
    context, start = around(draw, name := draw.choice([*NAMES]), number)
    answers = {"text": [name], "answer_start": [start]}
    return {"id": str(number), "question": "bo 很好?", "context": context, "answers": answers}


def embed(draw, number):
    name = f"{WORDS[15 + number % 41]} {[*NAMES, 'ke'][number // 41]}"
    return {"anchor": f"{name}? 😀", "positive": around(draw, name, number)[0]}


def write_shape_and_tokenizer(kind, folder):
    """`--model` and `--vocab`, for one layer."""
    if kind == "unigram":
        write_start("xlm-roberta", folder, num_hidden_layers=1, max_position_embeddings=POSITIONS + 2)
        tokenizer, config = (json.loads((folder / name).read_text()) for name in ("tokenizer.json", "config.json"))
        tokenizer["model"]["vocab"] += [[piece, -1.0] for piece in [*CHINESE, *SIGNS, *WORDS, "我们"]]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "config.json").write_text(json.dumps(config | {"vocab_size": len(tokenizer["model"]["vocab"])}))
        return {"model": folder / "config.json", "vocab": folder}
    if kind == "bpe":
        vocabulary, name = learn_byte_pairs([filler(random.Random(n), 5) for n in range(99)], 310), "tokenizer.json"
    else:
        vocabulary, name = Vocabulary([*VOCABULARY.tokens, *CHINESE, *SIGNS], Normalization()), "vocab.txt"
    folder.mkdir()
    vocabulary.save_tokens(folder / name)
    shape = {"vocab_size": len(vocabulary), "num_hidden_layers": 1, "max_position_embeddings": POSITIONS}
    (folder / "config.json").write_text(json.dumps(dataclasses.asdict(CONFIG) | shape))
    return {"model": folder / "config.json", "vocab": folder / name}


def score_classify(records, answers):
    return {"accuracy": metrics.accuracy_score(*([row["label"] for row in rows] for rows in (records, answers)))}


def score_several(records, answers):
    gold, found = ([np.isin([*NAMES], row["labels"]) for row in rows] for rows in (records, answers))
    return {f"{mean}_f1": metrics.f1_score(gold, found, average=mean) for mean in ("micro", "macro")}


def spans_of(answer):
    return [(entity["start"], entity["end"], entity["label"]) for entity in answer["entities"]]


def score_tag(records, answers):
    right = sum(tuple(row["spans"][0]) in spans_of(answer) for row, answer in zip(records, answers, strict=True))
    found = sum(len(answer["entities"]) for answer in answers)
    return {"precision": right / found, "recall": right / len(records), "f1": 2 * right / (found + len(records))}


def score_qa(records, answers):
    def words(text, context):
        """SQuAD's, but where Chinese characters outnumber other words, each is a word, and no sign counts."""
        if len(re.findall(f"[{CHINESE}]", start := context[:1000])) > len(re.findall("[a-z]+", start)):
            text = re.sub(f"[{CHINESE}]", r" \g<0> ", re.sub(f"[{re.escape(SIGNS)}]", "", text))
        return re.sub(r"\b(a|an|the)\b", " ", re.sub(f"[{re.escape(string.punctuation)}]", "", text)).split()

    exact, f1 = [], []
    for row, answer in zip(records, answers, strict=True):
        gold, found = (words(text, row["context"]) for text in (row["answers"]["text"][0], answer["answer"]))
        exact.append(gold == found)
        f1.append(2 * (collections.Counter(gold) & collections.Counter(found)).total() / len(gold + found))
    return {"exact": np.mean(exact), "f1": np.mean(f1)}


def score_embed(records, answers):
    queries, documents = np.split(np.array([answer["embedding"] for answer in answers]), 2)
    return {"ndcg_at_10": metrics.ndcg_score(np.eye(len(queries)), queries @ documents.T, k=10)}


def compare_classify(folder, inputs, answers):
    from transformers import pipeline

    theirs = pipeline("text-classification", folder, top_k=None)([row["text"] for row in inputs], truncation=True)
    for scores, answer in zip(theirs, answers, strict=True):
        assert_alike({one["label"]: one["score"] for one in scores}, answer["probabilities"])
        labels = [one["label"] for one in scores if one["score"] >= 0.5] if "labels" in answer else scores[0]["label"]
        assert labels == answer.get("labels", answer.get("label"))


def compare_tag(folder, inputs, answers):
    """transformers reads no further than the model's length, and may count the space before an entity."""
    from transformers import pipeline

    theirs = pipeline("token-classification", folder)
    assert (theirs.model.config.tfbert_tag_unit == "word") == ("##x" in theirs.tokenizer.get_vocab())
    strategy = {"word": "first", "token": "simple"}[theirs.model.config.tfbert_tag_unit]
    for row, answer in zip(inputs, answers, strict=True):
        if len(theirs.tokenizer(text := row["text"])["input_ids"]) <= POSITIONS:
            found = [
                (one["end"] - len(spelt.lstrip()), one["start"] + len(spelt.rstrip()), one["entity_group"])
                for one in theirs(text, aggregation_strategy=strategy)
                if (spelt := text[one["start"] : one["end"]]).strip()
            ]
            assert [*dict.fromkeys(found)] == spans_of(answer)


def compare_qa(folder, inputs, answers):
    """The likeliest span of any window, among the tokens that are more than a space."""
    import torch
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row, answer in zip(inputs, answers, strict=True):
        room = tokenizer.model_max_length - len(tokenizer(row["question"])["input_ids"])
        room -= tokenizer.num_special_tokens_to_add(pair=True) - tokenizer.num_special_tokens_to_add()
        flags = {"truncation": "only_second", "stride": room // 2, "return_overflowing_tokens": True, "padding": True}
        windows, spans = tokenizer(row["question"], row["context"], **flags, return_tensors="pt"), []
        windows.pop("overflow_to_sample_mapping")
        with torch.no_grad():
            logits = torch.stack(model(**windows).to_tuple(), 1)
        for window, both in zip(windows.encodings, logits, strict=True):
            places = [n for n, owner in enumerate(window.sequence_ids) if owner == 1]
            places = [n for n in places if row["context"][slice(*window.offsets[n])].strip()]
            opening, closing = both[:, [0, *places]].softmax(1)[:, 1:].tolist()
            spans += [
                (opens * closes, row["context"][window.offsets[first][0] : window.offsets[last][1]].strip())
                for first, opens in zip(places, opening, strict=True)
                for last, closes in zip(places, closing, strict=True)
                if 0 <= last - first < 30
            ]
        assert_alike([*max(spans)], [answer["score"], answer["answer"]])


def compare_embed(folder, inputs, answers):
    from sentence_transformers import SentenceTransformer

    theirs, (queries, documents) = SentenceTransformer(folder), np.split(np.array([row["text"] for row in inputs]), 2)
    expected = [*theirs.encode_query(queries.tolist()), *theirs.encode_document(documents.tolist())]
    np.testing.assert_allclose([answer["embedding"] for answer in answers], expected, atol=1e-5)


TASKS = {
    "classify": (classify, score_classify, compare_classify),
    "several": (several, score_several, compare_classify),
    "tag": (tag, score_tag, compare_tag),
    "qa": (qa, score_qa, compare_qa),
    "embed": (embed, score_embed, compare_embed),
}
# A tagger depends most on its tokenizer's offsets. Other tasks meet their tokenizer mostly in token ids.
PAIRS = {"wordpiece": ["several", "tag"], "bpe": ["tag", "qa", "embed"], "unigram": ["classify", "tag"]}


@pytest.mark.parametrize(("task", "kind"), [(task, kind) for kind, tasks in PAIRS.items() for task in tasks])
@pytest.mark.usefixtures("replaying_here")
def test_every_way_to_an_answer_gives_the_same(task, kind, tmp_path, monkeypatch):
    (make, score, compare), draw = TASKS[task], random.Random(0)
    train, records = [make(draw, n) for n in range(96)], [make(draw, n) for n in range(96, 128)]
    held_out = write_lines(tmp_path / "held-out.jsonl", records)
    flags = write_shape_and_tokenizer(kind, tmp_path / "start") | {"steps": 30, "learning_rate": 2e-2, "eval_every": 30}
    flags |= {"max_length": POSITIONS} if task == "qa" else {}
    flags |= {"best_metric": "accuracy"} if task == "classify" else {}  # By f1, its run's score would be cross-fitted.
    flags |= {"total_batch_size": 12} | ({"query_prompt": "bo ", "document_prompt": "bu "} if task == "embed" else {})
    with without_graphs():
        name = "classify" if task == "several" else task
        model = tfbert.finetune(name, train=train, eval=held_out, **flags, output=tmp_path / "run")
        evaluated = tfbert.load(folder := str(tmp_path / "run/model")).evaluate(held_out)

    if task == "embed":
        roles = {"query": "anchor", "document": "positive"}
        inputs = [{"text": row[key], "prompt_name": role} for role, key in roles.items() for row in records]
        texts = {role: [row[key] for row in records] for role, key in roles.items()}
        answers = [answer for role in roles for answer in model.predict(texts[role], prompt_name=role)]
    else:
        inputs = [{key: row[key] for key in ("text", "question", "context") if key in row} for row in records]
        answers = model.predict(inputs)
    assert any(answer["truncated"] for answer in answers) == (task not in ("tag", "qa"))

    for name, share in score(records, answers).items():
        assert 0 < 100 * share == pytest.approx(evaluated[name])
        if task != "several":  # Its run's score is cross-fitted.
            assert model.scores[name] == pytest.approx(evaluated[name])
    assert "95% interval" in (tmp_path / "run/model/README.md").read_text()

    monkeypatch.setattr(saved_model, "check_reload", lambda *_: 0.0)  # It is loaded here, which spares a new process.
    exported = tf.saved_model.load(str(model.export(tmp_path / "export")))
    assert_alike([*map(client.as_predicted, client.query(exported.signatures["serving_default"], inputs))], answers)
    compare(folder, inputs, answers)
