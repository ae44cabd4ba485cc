import itertools
import threading

import pytest

from tfbert.streams import map_on_threads


def test_a_map_on_threads_keeps_the_order_and_reads_little_ahead():
    numbers = itertools.count()
    squares = map_on_threads(lambda number: number**2, numbers, threads=3)
    assert list(itertools.islice(squares, 20)) == [number**2 for number in range(20)]
    squares.close()
    assert next(numbers) <= 20 + 2 * 3


def test_a_failure_begins_no_more_items_and_waits_for_those_under_way():
    second_has_begun = threading.Event()
    ended = []

    def work(number):
        if number == 0:
            second_has_begun.wait()
            raise ValueError("first")
        second_has_begun.set()
        threading.Event().wait(0.3)
        ended.append(number)

    with pytest.raises(ValueError, match="first"):
        list(map_on_threads(work, range(100), threads=2))
    assert ended == [1]
