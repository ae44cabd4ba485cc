"""Toy data for the fine-tuning tasks, with rules that the toy model can learn in a few steps."""

import json
import random
from pathlib import Path
from typing import NamedTuple

from tests.support import CONFIG, VOCABULARY, WORDS
from tfbert.modeling import save_model
from tfbert.tasks.pretraining.model import PretrainingModel

LEARN = ["--total-batch-size=12", "--steps=100", "--learning-rate=1e-2", "--log-every=1", "--eval-every=50"]
LEARN += ["--num-buckets=2"]


class Case(NamedTuple):
    command: list
    held_out: Path  # Also valid input for `tfbert predict`.


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def filler(draw, most):
    return [draw.choice(WORDS[5:]) + draw.choice(["", "", "x"]) for _ in range(draw.randint(1, most))]


def classify(draw):
    words, good = filler(draw, 12), draw.random() < 0.5
    return {"text": " ".join([*words, *["ba" if good else "be"] * 3]), "label": "good" if good else "bad"}


def several(draw):
    """Ten labels, which take more than a byte. Two can be learnt, and the others are rare."""
    labels = [label for label in ("ba", "be") if draw.random() < 0.5]
    rare = [str(draw.randrange(8))] * (draw.random() < 0.2)
    return {"text": " ".join([*filler(draw, 6), *labels * 3]), "labels": labels + rare}


def regress(draw):
    count = draw.randint(0, 4)
    return {"text": " ".join(filler(draw, 30)), "text_pair": "ba " * count + "be " * (4 - count), "label": count / 2}


def tag(draw):
    before, after = filler(draw, 20), filler(draw, 8)
    words, tags = [*before, "bax", "be", *after], [*["O"] * len(before), "B-NAME", "I-NAME", *["O"] * len(after)]
    return {"tokens": words, "tags": tags, "text": " ".join(words)}


def qa(draw):
    before, answerable = "  É " + " ".join(filler(draw, 30)) + " ", draw.random() < 0.7
    answers = {"text": ["BÁ be"] * answerable, "answer_start": [len(before)] * answerable}
    context = before + "BÁ be " * answerable + " ".join(filler(draw, 8))
    return {"id": f"q{draw.random()}", "question": "bi bo", "context": context, "answers": answers}


def embed(draw):
    """A query names two words of its document, in which they stand among others."""
    words = draw.sample(WORDS[:20], 2)
    others = [draw.choice(WORDS[20:]) for _ in range(draw.randint(1, 16))]
    return {"anchor": " ".join(words), "positive": " ".join(draw.sample([*words, *others], len(others) + 2))}


def rerank(draw):
    """Whatever the query, the answer is the text that ends so."""
    pair = embed(draw)
    return pair | {"positive": pair["positive"] + " bu bu bu", "negative": embed(draw)["positive"]}


def write_beir(folder, pairs):
    """Query n is answered by document n."""
    (folder / "qrels").mkdir(parents=True)
    write_lines(folder / "queries.jsonl", [{"_id": f"q{n}", "text": pair["anchor"]} for n, pair in enumerate(pairs)])
    write_lines(folder / "corpus.jsonl", [{"_id": f"d{n}", "text": pair["positive"]} for n, pair in enumerate(pairs)])
    judgements = "".join(f"q{n}\td{n}\t1\n" for n in range(len(pairs)))
    (folder / "qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judgements}")
    return folder


def write_tasks(folder):
    save_model(folder / "start", PretrainingModel(CONFIG), CONFIG, VOCABULARY)
    cases = {}
    tasks = {classify: "classify", several: "classify", regress: "classify --regression", tag: "tag", qa: "qa"}
    tasks |= {embed: "embed", rerank: "rerank"}
    for make, task in tasks.items():
        draw, name = random.Random(0), make.__name__
        train, held_out = (
            write_lines(folder / f"{name}-{count}.jsonl", [make(draw) for _ in range(count)]) for count in (200, 41)
        )
        flags = ["--init-from", folder / "start", "--train", train, "--eval", held_out, "--max-length", 32]
        cases[name] = Case(["finetune", *task.split(), *map(str, flags)], held_out)
    return cases
