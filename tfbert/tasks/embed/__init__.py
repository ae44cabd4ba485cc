"""Vectors for search and similarity."""

from tfbert.tasks.embed.task import Embed

__all__ = ["Embed"]
