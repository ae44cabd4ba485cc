"""A run folder in a bucket. It has the layout of one on a disk, and is read and written through a local copy."""

from tfbert.remote_run.reading import fetch_history, fetch_model
from tfbert.remote_run.writing import RemoteRun, run_to_write

__all__ = ["RemoteRun", "fetch_history", "fetch_model", "run_to_write"]
