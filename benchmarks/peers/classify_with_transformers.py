"""Fine-tunes a classifier on a CSV with transformers' Trainer at its fastest, saves it, and prints its accuracy.

It has bfloat16 where that is native, batches of like lengths that are padded to their longest, and the fused
AdamW. Its attention does without SDPA, which is slower on a CPU for such short texts. It writes no checkpoint.
"""

import argparse
import csv
import json
from pathlib import Path

import transformers


def read(path: str) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def encode(
    rows: list[dict[str, str]], tokenizer: transformers.PreTrainedTokenizerBase, labels: list[str]
) -> list[dict]:
    ids = tokenizer([row["text"] for row in rows], truncation=True).input_ids
    return [{"input_ids": own, "labels": labels.index(row["label"])} for own, row in zip(ids, rows, strict=True)]


def accuracy(found: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": 100 * float((found.predictions.argmax(1) == found.label_ids).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--init-from", "--train", "--eval", "--output"):
        parser.add_argument(name)
    for name in ("--seed", "--epochs", "--total-batch-size"):
        parser.add_argument(name, type=int)
    parser.add_argument("--learning-rate", type=float)
    options = parser.parse_args()

    train, test = read(options.train), read(options.eval)
    labels = sorted({row["label"] for row in train + test})
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.init_from)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.init_from, id2label=dict(enumerate(labels)), attn_implementation="eager"
    )
    arguments = transformers.TrainingArguments(
        options.output,
        seed=options.seed,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.total_batch_size,
        per_device_eval_batch_size=options.total_batch_size,
        learning_rate=options.learning_rate,
        warmup_steps=0.1,  # This share, the decay and the epsilon are tfbert's defaults.
        weight_decay=0.01,
        adam_epsilon=1e-6,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split()),
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=encode(train, tokenizer, labels),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    scores = trainer.evaluate(encode(test, tokenizer, labels))
    trainer.save_model()
    print(json.dumps({"accuracy": scores["eval_accuracy"]}))


if __name__ == "__main__":
    main()
