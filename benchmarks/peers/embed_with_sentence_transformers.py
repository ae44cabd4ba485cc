"""sentence-transformers' in-batch loss, plain or cached, with batches free of duplicates and the fused AdamW.

It saves the model, and prints the seconds of its steps.
"""

import argparse
import json
import time

import datasets
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.sampler import NoDuplicatesBatchSampler
from sentence_transformers.sentence_transformer.losses import (
    CachedMultipleNegativesRankingLoss,
    MultipleNegativesRankingLoss,
)
from training import optimizer_and_schedule


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("--init-from", "--train", "--output"):
        parser.add_argument(name)
    for name in ("--seed", "--epochs", "--total-batch-size", "--max-length"):
        parser.add_argument(name, type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--mini-batch-size", type=int, default=16, help="Of the cached loss, or 0 for the plain one.")
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--attention", default="sdpa")
    options = parser.parse_args()
    transformers.set_seed(options.seed)
    dropout = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), options.dropout)
    attention = {"attn_implementation": options.attention}
    model = SentenceTransformer(options.init_from, device="cpu", config_kwargs=dropout, model_kwargs=attention).train()
    model.max_seq_length = options.max_length
    if options.bfloat16:  # As in its Trainer, the loss stays in float32.
        model.forward = torch.autocast("cpu")(model.forward)
    with open(options.train, encoding="utf-8") as file:
        pairs = datasets.Dataset.from_list([json.loads(line) for line in file])
    sampler = NoDuplicatesBatchSampler(pairs, options.total_batch_size, False, [], torch.Generator(), options.seed)
    batches = []
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        batches += sampler

    size = options.mini_batch_size
    loss = (
        CachedMultipleNegativesRankingLoss(model, mini_batch_size=size) if size else MultipleNegativesRankingLoss(model)
    )
    optimizer, schedule = optimizer_and_schedule(model, options.learning_rate, len(batches))
    began = time.perf_counter()
    for chosen in batches:
        texts = pairs[chosen]
        loss([model.preprocess(texts[column]) for column in ("anchor", "positive")], None).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - began
    model.save(options.output, create_model_card=False)
    print(json.dumps({"steps": len(batches), "training_seconds": seconds}))


if __name__ == "__main__":
    main()
