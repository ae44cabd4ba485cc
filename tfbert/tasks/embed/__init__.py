"""Vectors for search and similarity."""
