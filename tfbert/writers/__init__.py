"""Rows as a file of the kind that its name asks for."""

from tfbert.writers.tables import fitting, is_array, is_table, write_rows

__all__ = ["fitting", "is_array", "is_table", "write_rows"]
