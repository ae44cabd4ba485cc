"""Masked-LM and next-sentence pre-training, and filling masks."""
