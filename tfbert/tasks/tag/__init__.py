"""Tagging: a label for each word, read at its first piece."""

from tfbert.tasks.tag.model import TagModel
from tfbert.tasks.tag.task import Item, Tag, Word

__all__ = ["Item", "Tag", "TagModel", "Word"]
