"""What the fine-tuning peers share."""

import torch
import transformers


def optimizer_and_schedule(model: torch.nn.Module, rate: float, steps: int) -> tuple[torch.optim.AdamW, object]:
    """As tfbert's: no decay for biases and norms, and a linear schedule with a tenth of warm-up."""
    decayed, others = ([x for x in model.parameters() if (x.ndim > 1) == kind] for kind in (True, False))
    groups = [{"params": decayed, "weight_decay": 0.01}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, rate, fused=True)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
