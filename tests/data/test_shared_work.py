"""Preparing a corpus with several processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.jobs import run_job, two_ranks
from tests.support import VOCABULARY, toy_text
from tfbert.config import PretrainSettings
from tfbert.data.shared_work import SharedWork
from tfbert.errors import UserError
from tfbert.readers.corpus import read_corpus
from tfbert.tasks import Pretraining
from tfbert.tasks.pretraining import cutting
from tfbert.text import Tokenizer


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


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_preparing_goes_on_after_a_crash_to_the_shards_of_one_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "SHARD_TOKENS", 5_000)
    monkeypatch.setattr(cutting, "_BATCH_CHARACTERS", 1_000)
    (path := tmp_path / "corpus.txt").write_text(toy_text(2000))
    work = SharedWork(tmp_path / "unbroken", goal=tmp_path / "never")
    expected = list(cutting.cut_corpus(read_corpus([path]), Tokenizer(VOCABULARY), 32, PretrainSettings(), work))
    cut_shard, cut = cutting.cut_shard, []

    def crash_once(number, *rest):
        cut.append(number)
        if cut == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return cut_shard(number, *rest)

    monkeypatch.setattr(cutting, "cut_shard", crash_once)
    with pytest.raises(KeyboardInterrupt):
        Pretraining().examples(path, VOCABULARY, 32, cache=str(tmp_path))
    store = Pretraining().examples(path, VOCABULARY, 32, cache=str(tmp_path)).store
    assert cut == [0, 1, 2, 3, *range(3, len(expected))]
    for number, shard in enumerate(expected):
        np.testing.assert_equal(dict(store.shard(number)), dict(shard.arrays))
    assert [path.name for path in (tmp_path / "stores").iterdir() if path.is_dir()] == [store.folder.name]


@pytest.mark.cluster
def test_two_ranks_prepare_the_store_that_one_does(cli, toy, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text((toy_text(2000) + "\n") * 100)
    command = ["prepare", "--train", corpus, "--vocab", toy.vocab, "--max-length", 32, "--cache-dir"]
    assert cli(*command, tmp_path / "one").code == 0
    outcome = run_job(two_ranks("gloo", *command, tmp_path / "two"))
    assert outcome.code == 0, outcome.err
    assert outcome.out.count("stores") == 1
    [one], [two] = (
        [path for path in (tmp_path / name / "stores").iterdir() if path.is_dir()] for name in ("one", "two")
    )
    assert len(files_of(one)) > 2
    assert files_of(one) == files_of(two)


def test_a_bad_line_leaves_no_pieces_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "_BATCH_CHARACTERS", 100)
    (path := tmp_path / "corpus.jsonl").write_text('{"text": "ba be bi bo bu."}\n' * 2000 + "{\n")
    with pytest.raises(UserError, match="line 2001"):
        Pretraining().examples(path, VOCABULARY, 32, cache=str(tmp_path))
    assert not [path for path in (tmp_path / "stores").iterdir() if path.is_dir()]


def test_a_damaged_piece_is_made_again(tmp_path):
    def pieces():
        work = SharedWork(tmp_path / "pieces", goal=tmp_path / "goal")
        return [piece["n"].tolist() for piece in work.map(lambda n: {"n": np.full(9, n)}, [1, 2], str, 1)]

    assert pieces() == [[1] * 9, [2] * 9]
    (path := tmp_path / "pieces/1-2").write_bytes(path.read_bytes()[:-20] + bytes(20))
    assert pieces() == [[1] * 9, [2] * 9]
