"""A training run in stages: resolve, prepare, plan, fit and save. `train.py` goes through them."""
