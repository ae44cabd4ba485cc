"""Queries SavedModels as a program that cannot import tfbert. Takes a JSON file of [folder, records] pairs."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["tfbert", "keras", "tensorflow_text"]))

import numpy as np
import tensorflow as tf


def plain(value):
    return value.decode() if isinstance(value, bytes) else [*map(plain, value)] if isinstance(value, list) else value


def query(signature, records, batch_size=64):
    """A dict of plain values for each record."""
    found = []
    for start in range(0, len(records), batch_size):
        batch = records[start : start + batch_size]
        names = signature.structured_input_signature[1]
        outputs = signature(**{name: tf.constant(np.array([row[name] for row in batch], object)) for name in names})
        columns = {name: plain(values.numpy().tolist()) for name, values in outputs.items()}
        assert {len(column) for column in columns.values()} == {len(batch)}
        found += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return found


def as_predicted(row):
    """In the form that `tfbert predict` prints."""
    row = dict(row)
    if "all_labels" in row:
        row["labels"] = row["labels"][: row.pop("count")]
        row["probabilities"] = dict(zip(row.pop("all_labels"), row["probabilities"], strict=True))
    elif "count" in row:
        count, truncated = row.pop("count"), row.pop("truncated")
        entities = [{name: values[index] for name, values in row.items()} for index in range(count)]
        return {"entities": entities, "truncated": truncated}
    elif "labels" in row:
        row["probabilities"] = dict(zip(row.pop("labels"), row["probabilities"], strict=True))
    return row | {"tokens": [], "scores": []} if "tokens" in row and not any(row["scores"]) else row


if __name__ == "__main__":
    for folder, records in json.loads(Path(sys.argv[1]).read_text()):
        model = tf.saved_model.load(folder)
        print(json.dumps([as_predicted(row) for row in query(model.signatures["serving_default"], records)]))
