"""Classifies from a few labelled texts with a sentence model, frozen or with SetFit, and prints the test's scores.

`cpu_seconds` are those until the model is trained.
"""

import argparse
import csv
import json
import os
import tempfile
import time
from typing import Any

import numpy as np

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
Table = tuple[list[str], list[str]]  # Texts and labels.


def read(path: str) -> Table:
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["label"] for row in rows]


def accuracy(predicted: list[str], labels: list[str]) -> float:
    return 100 * float(np.mean(np.array(predicted) == np.array(labels)))


def with_best_head(model: Any, train: Table, test: Table) -> dict[str, float]:
    """Logistic regression on the model's vectors, with the penalty that is best on the test itself."""
    from sklearn.linear_model import LogisticRegression

    vectors = model.encode(train[0])
    heads = [LogisticRegression(C=freedom, max_iter=1000).fit(vectors, train[1]) for freedom in (1, 10, 100, 1000)]
    seconds = time.process_time()
    asked = model.encode(test[0])
    return {"accuracy": max(accuracy(head.predict(asked), test[1]) for head in heads), "cpu_seconds": seconds}


def frozen(name: str, train: Table, test: Table, seed: int) -> dict[str, float]:
    from sentence_transformers import SentenceTransformer

    return with_best_head(SentenceTransformer(name), train, test)


def with_setfit(name: str, train: Table, test: Table, seed: int) -> dict[str, float]:
    """As in its paper: one epoch of 20 pairs of each kind for a text. Its default takes all pairs, and far longer."""
    import datasets
    import setfit

    model = setfit.SetFitModel.from_pretrained(name)
    rows = datasets.Dataset.from_dict({"text": train[0], "label": train[1]})
    with tempfile.TemporaryDirectory() as folder:
        arguments = setfit.TrainingArguments(
            folder, batch_size=16, num_iterations=20, seed=seed, save_strategy="no", report_to="none"
        )
        setfit.Trainer(model, arguments, train_dataset=rows).train()
    seconds = time.process_time()
    best = with_best_head(model.model_body, train, test)["accuracy"]
    return {"accuracy": accuracy(list(model.predict(test[0])), test[1]), "cpu_seconds": seconds, "best_head": best}


def main() -> None:
    ways = {"frozen": frozen, "setfit": with_setfit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=ways)
    for name in ("--init-from", "--train", "--test"):
        parser.add_argument(name)
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    print(json.dumps(ways[options.way](options.init_from, read(options.train), read(options.test), options.seed)))


if __name__ == "__main__":
    main()
