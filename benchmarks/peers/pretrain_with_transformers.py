"""Pre-trains transformers' BERT with AdamW in a careful user's loop, and prints its held-out losses.

The folder holds the text as token ids: sequences-LENGTH.npy for each length, and held-out.npz with its masks.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from with_transformers import SparseBertForMaskedLM

PAD, MASK, FIRST_ORDINARY = 0, 4, 5  # As `tfbert vocab` numbers its tokens.
BATCHES_SORTED_TOGETHER, ROWS_SCORED_TOGETHER, POINTS = 50, 64, 8


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name in ("--vocab-size", "--max-length", "--tokens", "--total-batch-size", "--short-length", "--seed"):
        parser.add_argument(name, type=int, required=True)
    for name in ("--learning-rate", "--mask-prob", "--short-share", "--warmup-ratio", "--decay-ratio"):
        parser.add_argument(name, type=float, required=True)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--output", type=Path, help="A folder for the trained model.")
    return parser.parse_args()


def batches(sequences: np.ndarray, size: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Endless shuffled batches of like lengths, padded to their longest."""
    lengths = np.count_nonzero(sequences != PAD, 1)
    while True:
        order = random.permutation(len(sequences))[: len(sequences) // size * size]
        for start in range(0, len(order), size * BATCHES_SORTED_TOGETHER):
            group = order[start : start + size * BATCHES_SORTED_TOGETHER]
            for rows in random.permutation(group[np.argsort(lengths[group])].reshape(-1, size)):
                yield sequences[rows, : lengths[rows].max()]


def masked(ids: np.ndarray, options: argparse.Namespace, random: np.random.Generator) -> dict[str, torch.Tensor]:
    """BERT's masking: of the chosen tokens, 80% are hidden, 10% are random and 10% stay."""
    positions = np.flatnonzero((ids >= FIRST_ORDINARY) & (random.random(ids.shape) < options.mask_prob))
    labels, action = ids.ravel()[positions], random.random(len(positions))
    others = random.integers(FIRST_ORDINARY, options.vocab_size, len(positions))
    shown = ids.copy()
    shown.flat[positions] = np.select([action < 0.8, action < 0.9], [MASK, others], labels)
    return as_tensors(input_ids=shown, attention_mask=ids != PAD, positions=positions, labels=labels)


def as_tensors(**arrays: np.ndarray) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(values).long() for name, values in arrays.items()}


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, held_out: dict[str, np.ndarray]) -> float:
    total = 0.0
    for start in range(0, len(held_out["input_ids"]), ROWS_SCORED_TOGETHER):
        batch = {name: values[start : start + ROWS_SCORED_TOGETHER] for name, values in held_out.items()}
        rows, slots = np.nonzero(batch["masked_lm_weights"])
        inputs = as_tensors(
            input_ids=batch["input_ids"],
            attention_mask=batch["attention_mask"],
            positions=rows * batch["input_ids"].shape[1] + batch["masked_lm_positions"][rows, slots],
            labels=batch["masked_lm_ids"][rows, slots],
        )
        total += model(**inputs)["loss"].item() * len(rows)
    return total / np.count_nonzero(held_out["masked_lm_weights"])


def main() -> None:
    options = read_options()
    transformers.set_seed(options.seed)
    torch.set_flush_denormal(True)
    random, held_out = np.random.default_rng(options.seed), dict(np.load(options.folder / "held-out.npz"))
    shape = {"hidden_size": options.width, "num_hidden_layers": options.layers}
    shape |= {"num_attention_heads": options.width // 64, "intermediate_size": 4 * options.width}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = SparseBertForMaskedLM(transformers.BertConfig(vocab_size=options.vocab_size, **shape, **no_dropout))
    decayed, others = ([x for x in model.parameters() if (x.ndim > 1) == kind] for kind in (True, False))
    groups = [{"params": decayed, "weight_decay": 0.01}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, options.learning_rate, eps=1e-6, fused=True)

    def phase(length: int) -> Iterator[np.ndarray]:
        """A batch has about as many tokens at every length."""
        size = options.total_batch_size * options.max_length // length
        return batches(np.load(options.folder / f"sequences-{length}.npy"), size, random)

    short, long = phase(options.short_length), phase(options.max_length)
    seen, curve = 0, {"tokens": [], "held_out_loss": []}
    while (done := seen / options.tokens) < 1:
        ids = next(short if done < options.short_share else long)
        seen += int(np.count_nonzero(ids != PAD))
        share = min(seen / options.tokens / options.warmup_ratio, (1 - done) / options.decay_ratio, 1)
        for group in optimizer.param_groups:
            group["lr"] = options.learning_rate * share
        model(**masked(ids, options, random))["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if seen * POINTS // options.tokens > len(curve["tokens"]):
            curve["tokens"].append(seen)
            curve["held_out_loss"].append(round(held_out_loss(model, held_out), 4))
    if options.output:
        model.save_pretrained(options.output)
    print(json.dumps(curve))


if __name__ == "__main__":
    main()
