"""The ways to compute a forward pass from one set of variables.

| Back end | For | How |
|---|---|---|
| `Backend` | Any use, and the default | Plain TensorFlow ops |
| `Compiled` | Training on a GPU | A micro-batch's two passes as one XLA program |
| `Staged` | Training on a CPU | Small XLA programs, which layers that are alike share |
| `Inference` | Predicting and serving | Kernels that copy no weight, and no work on padding |
| `onnx_graph.Onnx`, `Int8` | Export for ONNX Runtime | Its kernels, in float32 or 8 bits, and no work on padding |

A layer computes with its `backend`, which `with backend.attached_to(model)` sets for one trace.
"""

from tfbert.backends.inference import Inference
from tfbert.backends.plain import PLAIN, Backend, Compiled, for_cpu
from tfbert.backends.staged import Staged

__all__ = ["PLAIN", "Backend", "Compiled", "Inference", "Staged", "for_cpu"]
