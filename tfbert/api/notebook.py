"""A progress bar for Jupyter and Colab, which needs no widgets."""

import html
import sys
import time
from typing import Any


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class NotebookBar:
    """One output of the cell, redrawn at most twice a second."""

    def __init__(self, label: str, total: int) -> None:
        from IPython.display import DisplayHandle

        self._label, self._total, self._drawn_at = label, total, 0.0
        self._handle: Any = DisplayHandle()

    def update(self, done: float, detail: str) -> None:
        if done < self._total and time.monotonic() - self._drawn_at < 0.5:
            return
        bar = f'<progress value="{done}" max="{self._total}"></progress>'
        forms = {
            "text/html": f"{html.escape(self._label)} {bar} {html.escape(detail)}",
            "text/plain": f"{self._label} {done / max(self._total, 1):.0%} {detail}",
        }
        (self._handle.update if self._drawn_at else self._handle.display)(forms, raw=True)
        self._drawn_at = time.monotonic()
