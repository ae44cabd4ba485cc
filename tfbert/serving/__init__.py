"""SavedModels that go from strings to answers, in TensorFlow Serving's layout."""

from tfbert.serving.served import Served

__all__ = ["Served"]
