"""Tagging: the entities in a text, from a label for each word or token."""

from tfbert.tasks.tag.task import Tag

__all__ = ["Tag"]
