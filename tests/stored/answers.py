"""Compares today's predictions with stored ones."""

from tests.support import assert_alike


def assert_answers_as_stored(found, stored):
    """The stored ones are from before answers said whether they were `truncated`."""
    assert_alike([{name: row[name] for name in row.keys() - {"truncated"}} for row in found], stored)
