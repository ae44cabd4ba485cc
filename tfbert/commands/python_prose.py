"""A small English corpus that every Python has: its language reference and the standard library's docstrings."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "lib2to3"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def python_prose() -> Iterator[str]:
    """Documents with a paragraph on each line. No paragraph comes twice, so any of them can be held out."""
    seen: set[str] = set()
    for text in _texts():
        paragraphs = []
        for block in re.split(r"\n\s*\n", text):
            paragraph = " ".join(re.sub(r'[*`"]', "", block).split())
            if _is_prose(paragraph) and paragraph not in seen:
                seen.add(paragraph)
                paragraphs.append(paragraph)
        if paragraphs:
            yield "\n".join(paragraphs)


def _texts() -> Iterator[str]:
    from pydoc_data.topics import topics

    for topic in topics.values():
        yield from re.split(r"\n[*=~-]{4,}\n", topic)  # By section.
    root = Path(sysconfig.get_path("stdlib"))
    entries = [entry for entry in sorted(root.iterdir()) if entry.name not in _SKIPPED]
    for path in (path for entry in entries for path in (sorted(entry.rglob("*.py")) if entry.is_dir() else [entry])):
        if path.suffix == ".py" and not _SKIPPED & set(path.relative_to(root).parts):
            with warnings.catch_warnings(action="ignore"):
                yield from list(_docstrings(ast.parse(path.read_bytes())))


def _docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, _DOCUMENTED):
            yield from _docstrings(child)


def _is_prose(paragraph: str) -> bool:
    plain = len(re.findall(r"[A-Za-z ,.]", paragraph))
    return paragraph.count(" ") >= 5 and plain > 0.92 * len(paragraph) and ">>>" not in paragraph
