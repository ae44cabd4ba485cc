"""transformers on GoEmotions, or on Prodigy's spans. It prints a test file's scores.

A tenth of the training file chooses the epoch and the thresholds.
"""

import argparse
import csv
import json
import random
from collections.abc import Iterator

import numpy as np
import torch
import transformers
from sklearn.metrics import f1_score, precision_recall_curve
from training import optimizer_and_schedule

BATCH_SIZE, EMOTIONS = 32, 28


class Emotions:
    part = BATCH_SIZE

    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        kind = {"num_labels": EMOTIONS, "problem_type": "multi_label_classification"}
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **kind)
        self.collate = transformers.DataCollatorWithPadding(self.tokenizer)
        self.thresholds = np.full(EMOTIONS, 0.5)

    def read(self, path: str) -> Iterator[tuple[dict, np.ndarray]]:
        with open(path, newline="", encoding="utf-8") as file:
            for text, labels, _ in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
                marks = np.isin(np.arange(EMOTIONS), [*map(int, labels.split(","))])
                ids = self.tokenizer(text, truncation=True, max_length=128).input_ids
                yield {"input_ids": ids, "labels": marks.astype(float).tolist()}, marks

    def score(self, logits: list[torch.Tensor], gold: list[np.ndarray], tune: bool) -> dict[str, float]:
        """With the thresholds that were last tuned, each for its label's F1, and at 0.5."""
        probabilities, marks = torch.stack(logits).sigmoid().numpy(), np.stack(gold)
        for label in range(EMOTIONS if tune else 0):
            precision, recall, cuts = precision_recall_curve(marks[:, label], probabilities[:, label])
            self.thresholds[label] = cuts[np.argmax((precision * recall / (precision + recall + 1e-12))[:-1])]
        return {
            f"{prefix}{mean}_f1": 100 * f1_score(marks, probabilities >= cut, average=mean)
            for prefix, cut in (("", self.thresholds), ("untuned_", 0.5))
            for mean in ("micro", "macro")
        }


class Spans:
    """For one kind of entity: O, B and I on each word's first token."""

    part = 8

    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=3)
        self.collate = transformers.DataCollatorForTokenClassification(self.tokenizer)

    def read(self, path: str) -> Iterator[tuple[dict, tuple]]:
        with open(path, encoding="utf-8") as file:
            records = [record for record in map(json.loads, file) if record["answer"] == "accept"]
        for record in records:
            spans = {(span["start"], span["end"]) for span in record.get("spans", ())}
            found = self.tokenizer(record["text"], truncation=True, max_length=512, return_offsets_mapping=True)
            words, offsets = found.word_ids(), found.offset_mapping
            labels = [
                next((1 + (start > first) for first, last in spans if first <= start < last), 0) for start, _ in offsets
            ]
            is_first = [word is not None and word != words[place - 1] for place, word in enumerate(words)]
            labels = [label if first else -100 for label, first in zip(labels, is_first, strict=True)]
            extents = [(place, found.word_to_chars(words[place])) for place in np.flatnonzero(is_first)]
            yield {"input_ids": found.input_ids, "labels": labels}, (spans, extents)

    def score(self, logits: list[torch.Tensor], gold: list[tuple], tune: bool) -> dict[str, float]:
        """Words are tagged by their first tokens, and an entity counts if its characters are right."""
        right = total = 0
        for row, (spans, extents) in zip(logits, gold, strict=True):
            entities, before, tags = [], 0, row.argmax(1).tolist()
            for place, (start, end) in extents:
                if tags[place] == 2 and before:
                    entities[-1] = entities[-1][0], end
                elif tags[place]:
                    entities.append((start, end))
                before = tags[place]
            right, total = right + len(spans.intersection(entities)), total + len(spans) + len(entities)
        return {"f1": 200 * right / total}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=["emotions", "spans"])
    for name in ("--init-from", "--train", "--test"):
        parser.add_argument(name)
    for name in ("--seed", "--epochs"):
        parser.add_argument(name, type=int)
    parser.add_argument("--learning-rate", type=float)
    options = parser.parse_args()
    transformers.set_seed(options.seed)
    job = {"emotions": Emotions, "spans": Spans}[options.job](options.init_from)
    model, test = job.model, list(job.read(options.test))
    random.shuffle(pairs := list(job.read(options.train)))
    held_out, train = pairs[: len(pairs) // 10], [row for row, _ in pairs[len(pairs) // 10 :]]

    @torch.inference_mode()
    def score(pairs: list[tuple], tune: bool) -> dict[str, float]:
        rows, gold = zip(*sorted(pairs, key=lambda pair: len(pair[0]["input_ids"])), strict=True)
        batches = torch.utils.data.DataLoader(rows, BATCH_SIZE, collate_fn=job.collate)
        return job.score([row for batch in batches for row in model.eval()(**batch).logits], gold, tune)

    loader = torch.utils.data.DataLoader(train, BATCH_SIZE, shuffle=True, collate_fn=list)
    optimizer, schedule = optimizer_and_schedule(model, options.learning_rate, options.epochs * len(loader))
    scores = []
    for _ in range(options.epochs):
        model.train()
        for rows in loader:
            rows.sort(key=lambda row: len(row["input_ids"]))  # Parts of like lengths have less padding.
            parts = [job.collate(rows[start : start + job.part]) for start in range(0, len(rows), job.part)]
            labels = [int((part["labels"] != -100).sum()) for part in parts]
            sum(model(**part).loss * count / sum(labels) for part, count in zip(parts, labels, strict=True)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        scores.append((next(iter(score(held_out, tune=True).values())), score(test, tune=False)))
    print(json.dumps(max(scores, key=lambda pair: pair[0])[1]))


if __name__ == "__main__":
    main()
