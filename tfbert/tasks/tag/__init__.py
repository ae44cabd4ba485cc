"""Tagging: the entities in a text, from a label for each word or token."""
