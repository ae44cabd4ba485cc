"""Trains transformers' BERT on PyTorch, in a bare loop, until it is ended."""

import numpy as np
import torch
import transformers
from job import Job


def main() -> None:
    job = Job()
    settings = dict(job.settings)
    spans, compiled = settings.pop("task") == "qa", settings.pop("compiled")
    kind = transformers.BertForQuestionAnswering if spans else transformers.BertForMaskedLM
    model = kind(transformers.BertConfig(**settings)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.01, fused=True)
    forward = torch.compile(model, dynamic=True) if compiled else model

    def arguments(batch: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        given = {name: batch[name] for name in ("input_ids", "token_type_ids", "attention_mask")}
        if spans:
            given |= {"start_positions": batch["answer_first"], "end_positions": batch["answer_last"]}
        else:
            rows, slots = np.nonzero(batch["masked_lm_weights"])
            given["labels"] = np.full_like(batch["input_ids"], -100)
            given["labels"][rows, batch["masked_lm_positions"][rows, slots]] = batch["masked_lm_ids"][rows, slots]
        return {name: torch.from_numpy(values).long() for name, values in given.items()}

    batches = [arguments(batch) for batch in job.batches]
    for index in job.order():
        loss = forward(**batches[index]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        job.report(loss.item())


if __name__ == "__main__":
    main()
