"""Writes a model of transformers as ONNX files, as a user of ONNX Runtime would.

    python benchmarks/peers/to_onnx.py MODEL FOLDER

plain.onnx is PyTorch's export, fused.onnx has been through ONNX Runtime's optimizer for transformers, and int8.onnx and
fused_int8.onnx are its dynamic quantizations of the two.
"""

import inspect
import sys
from pathlib import Path

import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def main(name: str, folder: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(name)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name, attn_implementation="eager")
    taken = inspect.signature(model.forward).parameters
    names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in taken]
    output = "last_hidden_state" if model is model.base_model else "logits"
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    folder.mkdir(parents=True, exist_ok=True)
    plain = str(folder / "plain.onnx")
    torch.onnx.export(
        FirstOutput(model, names).eval(),
        (5 * mask, mask, 0 * mask)[: len(names)],
        plain,
        input_names=names,
        output_names=[output],
        dynamic_axes={name: {0: "rows", 1: "length"} for name in [*names, output]},
        opset_version=17,
        dynamo=False,
    )
    fused = optimize_model(plain, "bert", config.num_attention_heads, config.hidden_size)
    print("Fused:", {op: count for op, count in fused.get_fused_operator_statistics().items() if count})
    fused.save_model_to_file(str(folder / "fused.onnx"))
    quantize_dynamic(plain, folder / "int8.onnx")
    quantize_dynamic(folder / "fused.onnx", folder / "fused_int8.onnx", extra_options={"DefaultTensorType": 1})


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
