"""Reranking: a score for a query and a document that the model reads together."""
