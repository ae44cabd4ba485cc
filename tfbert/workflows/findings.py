"""Tells the user what an evaluation has found beyond its scores."""

from collections.abc import Mapping
from typing import Any

from tfbert.console import log, printable

_SHOWN = 3


def tell_details(details: Mapping[str, Any]) -> None:
    """The worst of each kind. The result has more."""
    if not details.get("mistakes"):
        return
    classes = sorted(details["per_class"].items(), key=lambda pair: pair[1]["f1"])[:_SHOWN]
    lines = ["The weakest classes:"]
    lines += [f"  {name}: F1 {found['f1']:.1f} on {found['support']:,}" for name, found in classes]
    lines += ["The most confused:"] * bool(details["confusions"])
    lines += [f"  {_mix_up(found)}: {found['count']:,} time(s)" for found in details["confusions"][:_SHOWN]]
    lines += ["The most confident mistakes:"]
    lines += [f"  {_mix_up(found)}: {found['text'][:80]!r}" for found in details["mistakes"][:_SHOWN]]
    for line in lines:
        log.info(printable(line))


def _mix_up(found: Mapping[str, Any]) -> str:
    return f"{found['label'] or 'no label'} taken for {found['predicted_label'] or 'no label'}"
