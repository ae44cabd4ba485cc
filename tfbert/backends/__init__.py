"""The ways to compute a forward pass."""
