"""How the answers of a quantized model differ from those of float32."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import special

Outputs = Mapping[str, np.ndarray]  # Of one row, without padding.
_OVER_TOKENS = ("start_logits", "end_logits")


def differences(
    pairs: Iterable[tuple[Outputs, Outputs]], thresholds: Sequence[float] | None = None
) -> dict[str, float]:
    """Cosines for embeddings, differences for a regression, and otherwise how the likeliest choices agree.

    With `thresholds`, each label is a choice of its own.
    """
    cosines, gaps, same, shifts = list[float](), list[float](), list[bool](), list[float]()
    for exact, quantized in pairs:
        for name in exact:
            a, b = exact[name][0].astype(np.float64), quantized[name][0].astype(np.float64)
            if name == "embedding":
                cosines.append(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-30))
            elif thresholds:
                a, b = special.expit([a, b])
                same += ((a >= thresholds) == (b >= thresholds)).tolist()
                shifts += np.abs(a - b).tolist()
            elif a.shape == (1,) and name not in _OVER_TOKENS:
                gaps.append(abs(a - b)[0])
            else:
                same += np.ravel(a.argmax(-1) == b.argmax(-1)).tolist()
                shifts += np.ravel(np.abs(special.softmax(a, -1) - special.softmax(b, -1)).max(-1)).tolist()
    if cosines:
        found = {"mean_cosine": np.mean(cosines), "least_cosine": np.min(cosines)}
    elif gaps:
        found = {"mean_difference": np.mean(gaps), "largest_difference": np.max(gaps)}
    else:
        found = {"same_choice_percent": 100 * np.mean(same), "mean_probability_difference": np.mean(shifts)}
        found["largest_probability_difference"] = np.max(shifts)
    return {name: float(value) for name, value in found.items()}
