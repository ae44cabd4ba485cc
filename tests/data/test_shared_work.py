"""Work on a stream that several processes share."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tfbert.data.shared_work import SharedWork


def squares(folder, make, items=range(12), digest=str):
    work = SharedWork(folder / "pieces", folder / "goal")
    return [int(piece["value"][0]) for piece in work.map(make, items, digest, ahead=4)]


def square(item):
    return {"value": np.array([item**2])}


def test_each_piece_is_made_once_and_all_get_all(tmp_path):
    made, both = [], threading.Barrier(2, timeout=60)

    def make(item):
        if item < 2:
            both.wait()  # Passes only if the two are at different pieces at once.
        made.append(item)
        return square(item)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(squares, [tmp_path] * 2, [make] * 2)) == [[item**2 for item in range(12)]] * 2
    assert sorted(made) == list(range(12))


def test_a_piece_whose_maker_failed_is_made_by_the_one_who_waited(tmp_path):
    claimed, passed = threading.Event(), threading.Event()

    def fail(item):
        claimed.set()
        passed.wait(60)
        raise KeyError

    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(squares, tmp_path, fail)
        claimed.wait(60)
        assert squares(tmp_path, lambda item: passed.set() or square(item))[:3] == [0, 1, 4]
        assert isinstance(failing.exception(), KeyError)


def test_pieces_of_other_content_are_not_taken(tmp_path):
    squares(tmp_path, square, [1, 2])
    assert squares(tmp_path, square, [1, 3]) == [1, 9]


def test_a_damaged_piece_is_made_again(tmp_path):
    def pieces():
        work = SharedWork(tmp_path / "pieces", goal=tmp_path / "goal")
        return [piece["n"].tolist() for piece in work.map(lambda n: {"n": np.full(9, n)}, [1, 2], str, 1)]

    assert pieces() == [[1] * 9, [2] * 9]
    (path := tmp_path / "pieces/1-2").write_bytes(path.read_bytes()[:-20] + bytes(20))
    assert pieces() == [[1] * 9, [2] * 9]
