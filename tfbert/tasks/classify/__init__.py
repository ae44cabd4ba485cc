"""Classification and regression, of one text or a pair."""

from tfbert.tasks.classify.task import Classify

__all__ = ["Classify"]
