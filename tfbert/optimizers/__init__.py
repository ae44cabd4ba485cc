"""Optimizers and a schedule for any Keras 3 model."""

from tfbert.optimizers.adamw import AdamW
from tfbert.optimizers.lamb import LAMB
from tfbert.optimizers.muon import Muon
from tfbert.optimizers.schedule import WarmupDecay

__all__ = ["LAMB", "AdamW", "Muon", "WarmupDecay"]
