"""sentence-transformers' `CrossEncoderTrainer`, with binary cross-entropy and the fused AdamW.

It saves the model, and prints the seconds of its steps.
"""

import argparse
import contextlib
import json
import sys

import datasets
import transformers
from sentence_transformers.cross_encoder import CrossEncoder, CrossEncoderTrainer, CrossEncoderTrainingArguments
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("--init-from", "--train", "--output"):
        parser.add_argument(name)
    for name in ("--seed", "--epochs", "--total-batch-size", "--max-length"):
        parser.add_argument(name, type=int)
    for name in ("--learning-rate", "--dropout"):
        parser.add_argument(name, type=float)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--attention", default="sdpa")
    options = parser.parse_args()
    transformers.set_seed(options.seed)
    dropout = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), options.dropout)
    settings = {"config_kwargs": dropout, "model_kwargs": {"attn_implementation": options.attention}}
    model = CrossEncoder(options.init_from, device="cpu", max_length=options.max_length, **settings)
    with open(options.train, encoding="utf-8") as file:
        pairs = datasets.Dataset.from_list([json.loads(line) for line in file])
    arguments = CrossEncoderTrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.total_batch_size,
        learning_rate=options.learning_rate,
        warmup_steps=0.1,
        weight_decay=0.01,
        optim="adamw_torch_fused",
        seed=options.seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        bf16=options.bfloat16,
    )
    with contextlib.redirect_stdout(sys.stderr):
        trained = CrossEncoderTrainer(model, arguments, pairs, loss=BinaryCrossEntropyLoss(model)).train()
    model.save(options.output, create_model_card=False)
    print(json.dumps({"steps": trained.global_step, "training_seconds": trained.metrics["train_runtime"]}))


if __name__ == "__main__":
    main()
