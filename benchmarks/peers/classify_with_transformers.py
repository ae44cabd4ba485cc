"""A careful user's fine-tuning loop: batches of like lengths, SDPA, and the fused AdamW. It prints its results."""

import argparse
import csv
import json
import statistics
import tempfile
import time

import torch
import transformers
from training import optimizer_and_schedule
from transformers.trainer_pt_utils import get_length_grouped_indices

LOG_EVERY = 10


def read(path: str, tokenizer: transformers.PreTrainedTokenizerBase) -> list[dict]:
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    ids = tokenizer([row["sentence"] for row in rows], truncation=True, max_length=128).input_ids
    return [{"input_ids": found, "labels": int(row["label"])} for found, row in zip(ids, rows, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("model", "--train", "--eval"):
        parser.add_argument(name)
    for name in ("--seed", "--steps", "--total-batch-size"):
        parser.add_argument(name, type=int)
    parser.add_argument("--learning-rate", type=float)
    options = parser.parse_args()
    size, steps = options.total_batch_size, options.steps
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model).train()
    train, held_out = read(options.train, tokenizer), read(options.eval, tokenizer)
    order = get_length_grouped_indices([len(row["input_ids"]) for row in train], size)
    # Trainer takes these batches from long to short. Shuffled, each span of steps sees all lengths, as tfbert's do.
    batches = [order[start : start + size] for start in (size * torch.randperm(len(order) // size)).tolist()]

    optimizer, schedule = optimizer_and_schedule(model, options.learning_rate, steps)
    speeds, tokens, began = [], 0, time.perf_counter()
    for step, chosen in enumerate(batches[:steps], 1):
        batch = tokenizer.pad([train[index] for index in chosen], return_tensors="pt")
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        tokens += int(batch["attention_mask"].sum())
        if step % LOG_EVERY == 0:
            speeds.append(tokens / (time.perf_counter() - began))
            tokens, began = 0, time.perf_counter()

    held_out.sort(key=lambda row: len(row["input_ids"]))
    hits = 0
    with torch.inference_mode():
        for start in range(0, len(held_out), size):
            batch = tokenizer.pad(held_out[start : start + size], return_tensors="pt")
            hits += int((model.eval()(**batch).logits.argmax(1) == batch["labels"]).sum())
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
    print(json.dumps({"accuracy": 100 * hits / len(held_out), "tokens_per_second": statistics.median(speeds)}))


if __name__ == "__main__":
    main()
