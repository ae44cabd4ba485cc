"""`--tracker`: a thread passes on what the run folder holds. Training knows nothing of it, and never waits for it."""

from tfbert.tracking.follower import check_tracker, tracking

__all__ = ["check_tracker", "tracking"]
