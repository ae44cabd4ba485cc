"""A corpus that is read in parts, loses its duplicates, and is streamed in windows of shards."""

import collections
import contextlib
import functools
import gzip
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.corpora import documents_in, examples_of, prepare, spy_on_reads, write_documents
from tests.jobs import run_job, two_ranks
from tests.support import VOCABULARY, WORDS, toy_text
from tfbert.config import CorpusSettings
from tfbert.data import duplicates, store, streamed_store
from tfbert.data.hold_out import HoldOut
from tfbert.data.shelf import Job, Shelf
from tfbert.distributed import launcher
from tfbert.errors import UserError
from tfbert.readers import parts
from tfbert.readers.corpus import read_corpus
from tfbert.readers.reading import Reading
from tfbert.storage import copies
from tfbert.tasks.pretraining import corpus, cutting
from tfbert.text import Tokenizer

pytestmark = pytest.mark.usefixtures("small_parts")
TEXTS = toy_text(600, sentences=(2, 6)).strip().split("\n\n")


def tokens_of(texts):
    return collections.Counter(map(tuple, Tokenizer(VOCABULARY).ids(texts)))


def contents(examples):
    return examples.store.fingerprint, (examples.store.folder / "store.json").read_text()


@pytest.fixture
def read(monkeypatch):
    return spy_on_reads(monkeypatch)


@pytest.fixture
def tokenized(monkeypatch):
    """The passages that have been tokenized."""
    found, sentences = [], cutting._sentences
    monkeypatch.setattr(cutting, "_sentences", lambda batch, *rest: found.extend(batch) or sentences(batch, *rest))
    return found


FORMS = {
    "a.txt": lambda texts: "\n\n".join(texts).encode(),
    "windows.txt": lambda texts: "\n \n".join(texts).replace("\n", "\r\n").encode("utf-8-sig"),
    "wiki_00": lambda texts: "".join(f'<doc id="1">\nba\n\n{text} é\n</doc>\n' for text in texts).encode(),
    "a.jsonl": lambda texts: "".join(json.dumps({"text": text}) + "\n" for text in texts).encode(),
    "array.json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1).encode(),
    "wide.txt": lambda texts: "\n\n".join(texts).encode("utf-16"),
    "packed": lambda texts: gzip.compress("\n\n".join(texts).encode()),
    "a.csv": lambda texts: "".join(f'"{text}"\n' for text in ["text", *texts]).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_parts_of_a_file_hold_the_passages_of_one_pass(tmp_path, name):
    (path := tmp_path / name).write_bytes(FORMS[name](TEXTS))
    settings, found, ranges = CorpusSettings(), [], 0
    for [span] in parts.plan_parts([path], copies.versions([path])):
        with contextlib.ExitStack() as stack:
            if excerpt := parts.read_span(span, settings, Reading(settings), stack):
                found += excerpt.passages(Reading(settings))
                ranges += 1
    assert found == list(read_corpus([path]))
    assert (ranges > 5) == (name in ("a.txt", "windows.txt", "wiki_00", "a.jsonl"))


@pytest.mark.parametrize("joint", ["\n", " "])
def test_a_document_longer_than_a_part_loses_no_token(tmp_path, joint):
    (path := tmp_path / "a.txt").write_text(text := joint.join(TEXTS).replace("\n", joint))
    found = documents_in(examples_of(path, tmp_path, nsp=False))
    assert len(found) > 5
    assert [token for document in found for token in document] == Tokenizer(VOCABULARY).ids([text])[0]


def test_each_of_four_ranks_reads_its_own_quarter_to_the_store_of_one(tmp_path, monkeypatch, read):
    path = write_documents(tmp_path / "a.jsonl", toy_text(1600, sentences=(2, 6)).split("\n\n"))
    alone = [contents(examples) for examples in prepare(path, tmp_path / "one", hold_out=HoldOut(0.1, 0))]
    assert 1 < sum(read.values()) / path.stat().st_size < 1.2

    rank, in_step, shares = threading.local(), threading.Barrier(4, timeout=60), collections.Counter()
    monkeypatch.setattr(launcher, "launched_as", lambda: (rank.number, 4))
    monkeypatch.setattr(corpus, "usable_cores", lambda: 1)
    missing = Shelf._missing  # Ranks of one speed: none is done with its share before the others.
    monkeypatch.setattr(Shelf, "_missing", lambda *given: (in_step.wait(), missing(*given))[1])
    read_range = copies.read_range

    def counted(path, start, stop):
        shares[rank.number] += stop - start
        return read_range(path, start, stop)

    def on_rank(number):
        rank.number = number
        in_step.wait()
        return [contents(examples) for examples in prepare(path, tmp_path / "four", hold_out=HoldOut(0.1, 0))]

    monkeypatch.setattr(copies, "read_range", counted)
    monkeypatch.setattr(Shelf, "piece", in_step_before(Shelf.piece, in_step))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(on_rank, range(4))) == [alone] * 4
    assert max(shares.values()) < 0.3 * sum(shares.values()) < 0.4 * path.stat().st_size


def in_step_before(piece, barrier):
    """All ranks find a store missing before any builds it."""

    def waiting(shelf, name, make):
        return piece(shelf, name, (lambda: (barrier.wait(), make())[1]) if name.startswith("names/") else make)

    return waiting


@pytest.mark.cluster
def test_two_real_ranks_prepare_the_store_that_one_does(cli, toy, tmp_path, monkeypatch):
    monkeypatch.undo()  # The ranks have the real sizes.
    for number in range(3):
        (tmp_path / f"{number}.txt").write_text(toy_text(5000, number))
    command = ["prepare", "--train", tmp_path / "*.txt", "--vocab", toy.vocab, "--max-length", 32, "--cache-dir"]
    assert cli(*command, tmp_path / "one").code == 0
    outcome = run_job(two_ranks("gloo", *command, tmp_path / "two"))
    assert (outcome.code, outcome.out.count("stores")) == (0, 1), outcome.err
    [one], [two] = (list((tmp_path / name).rglob("store.json")) for name in ("one", "two"))
    assert one.read_text() == two.read_text()


def test_preparing_goes_on_after_a_crash(tmp_path, monkeypatch, tokenized):
    path = write_documents(tmp_path / "a.jsonl", TEXTS)
    expected = contents(examples_of(path, tmp_path / "unbroken"))
    tokenized.clear()
    hashes = corpus._hashes
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "_hashes", lambda *given: 1 / 0 if len(tokenized) > 300 else hashes(*given))
        with pytest.raises(ZeroDivisionError):
            examples_of(path, tmp_path)
    tokenized.clear()
    assert contents(examples_of(path, tmp_path)) == expected
    assert 0 < len(tokenized) < 450


def test_only_new_text_is_read_tokenized_and_cut(tmp_path, read, tokenized):
    def work(max_length=32):
        read.clear(), tokenized.clear()
        before = set(tmp_path.rglob("shards/*"))
        examples = examples_of(tmp_path / "texts", tmp_path, max_length)
        return examples, {path.name for path in read}, len(tokenized), len(set(tmp_path.rglob("shards/*")) - before)

    for number in range(10):
        write_documents(tmp_path / f"texts/{number}.jsonl", TEXTS[55 * number :][:55])
    first, _, count, shards = work()
    assert (count, shards > 4) == (550, True)
    assert work()[1:] == ({"0.jsonl"}, 0, 0)  # Its first bytes tell text from TFRecords.
    longer, *cost = work(max_length=48)
    assert cost == [{"0.jsonl"}, 0, shards]
    assert documents_in(longer) == documents_in(first)

    write_documents(tmp_path / "texts/4b.jsonl", TEXTS[550:])
    more, files, count, new_shards = work()
    assert (files, count, new_shards <= 3) == ({"0.jsonl", "4b.jsonl"}, 50, True)
    assert contents(more) == contents(examples_of(tmp_path / "texts", tmp_path / "anew"))

    for path in list((tmp_path / "texts").iterdir()):
        shutil.move(shutil.copy(path, tmp_path / "copy"), path.with_name(f"x{path.name}"))
        path.unlink()
    moved, _, count, new_shards = work()
    assert (contents(moved), count, new_shards) == (contents(more), 0, 0)


def test_a_rewritten_file_of_the_same_size_and_time_is_noticed(tmp_path):
    (path := tmp_path / "a.txt").write_text("ba be.")
    status = path.stat()
    first = examples_of(path, tmp_path, nsp=False)
    path.write_text("bi bo.")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert documents_in(examples_of(path, tmp_path, nsp=False)) != documents_in(first)


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch):
    path, read_range = write_documents(tmp_path / "a.jsonl", TEXTS), copies.read_range
    monkeypatch.setattr(copies, "read_range", lambda *given: (path.touch(), read_range(*given))[1])
    with pytest.raises(UserError, match="changed while"):
        examples_of(path, tmp_path)


def test_tiny_files_share_shards_and_a_new_one_costs_few_of_them(tmp_path, tokenized):
    for number, text in enumerate(TEXTS[1:]):
        write_documents(tmp_path / f"texts/{number:03d}.jsonl", [text])
    totals = examples_of(tmp_path / "texts", tmp_path).store.totals
    assert totals["random_pairs"] > 0.3 * totals["pairs"]
    tokenized.clear()
    write_documents(tmp_path / "texts/100b.jsonl", TEXTS[:1])
    assert examples_of(tmp_path / "texts", tmp_path).store.totals["documents"] == 600
    assert len(tokenized) < 200


def test_a_bad_line_is_named_and_far_into_a_file_by_its_range(tmp_path, monkeypatch):
    path = write_documents(tmp_path / "a.jsonl", TEXTS)
    path.write_bytes(content := path.read_bytes() + b"{\n")
    with pytest.raises(UserError, match=r"a.jsonl, line 601: not a JSON"):
        examples_of(path, tmp_path)
    monkeypatch.setattr(parts, "_COUNTED_BYTES", 10_000)
    with pytest.raises(UserError, match=r"a.jsonl from byte ([\d,]+), line (\d+): not a JSON") as refusal:
        examples_of(path, tmp_path)
    byte, line = (int(word.strip(",:").replace(",", "")) for word in str(refusal.value).split()[3:6:2])
    assert content[byte - 1 :].split(b"\n")[line - 1] == b"{"
    assert examples_of(path, tmp_path, skip_bad_records=True).describe().startswith("1 bad records skipped, 600 doc")


def test_a_rank_soon_meets_the_mistake_of_another(tmp_path, monkeypatch):
    made = []

    def make(number):
        if number == 1:
            raise UserError("A mistake.")
        made.append(number)
        return b"piece"

    monkeypatch.setattr("tfbert.data.shelf._BETWEEN_REPORTS", 0)
    for rank in (1, 0):
        monkeypatch.setattr(launcher, "launched_as", lambda rank=rank: (rank, 2))
        with pytest.raises(UserError, match="A mistake"):
            Shelf(tmp_path).make_all({str(number): Job(functools.partial(make, number), 1) for number in range(20)})
    assert made == [0]


def test_repeats_are_those_that_a_set_finds(monkeypatch):
    monkeypatch.setattr(duplicates, "_SORTED_AT_ONCE", 300)
    draw = np.random.default_rng(0)
    known = draw.integers(2**64, size=1500, dtype=np.uint64)
    held_out, own = draw.choice(known, 100), draw.choice(known, 2001)
    found = duplicates.find_repeats(np.array_split(held_out, 3), np.array_split(own, 17))
    seen = set(held_out.tolist())
    expected = [value in seen or bool(seen.add(value)) for value in own.tolist()]
    assert duplicates.dropped_among(found.bits, 0, 2001).tolist() == expected
    assert duplicates.dropped_among(found.bits, 13, 100).tolist() == expected[13:113]
    assert (found.held_out, found.held_out + found.duplicates) == (np.isin(own, held_out).sum(), sum(expected))


@pytest.mark.parametrize("whole_word_mask", [False, True])
def test_duplicates_and_held_out_documents_are_dropped_and_counted(tmp_path, whole_word_mask):
    write_documents(tmp_path / "texts/a.jsonl", [*TEXTS[:400], "\u200b", *TEXTS[:400:8], "\u200b"])
    (tmp_path / "texts/b.txt").write_text("\n\n".join(TEXTS[300:500]))
    held = write_documents(tmp_path / "held.jsonl", [*TEXTS[490:], TEXTS[1].upper(), TEXTS[599]])
    train, held_out = prepare(tmp_path / "texts", tmp_path, held, whole_word_mask=whole_word_mask)
    assert collections.Counter(documents_in(train)) == tokens_of([TEXTS[0], *TEXTS[2:490]])
    assert collections.Counter(documents_in(held_out)) == tokens_of([TEXTS[1], *TEXTS[490:]])
    assert train.describe().startswith(
        "150 duplicate documents dropped, 11 documents dropped that are also held out, 489 documents"
    )


def test_held_out_files_change_the_training_data_only_by_what_they_share(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", TEXTS[:100])
    apart, sharing = (write_documents(tmp_path / f"{start}.jsonl", TEXTS[start:200]) for start in (100, 99))
    found = [prepare(path, tmp_path, held)[0].store.fingerprint for held in (None, apart, sharing)]
    assert found[0] == found[1] != found[2]
    with pytest.raises(UserError, match=r"Every document of .*a.jsonl is also in --eval.*--hold-out"):
        prepare(path, tmp_path, path)


def test_both_sides_of_a_hold_out_come_from_one_pass(tmp_path, tokenized):
    hold_out = HoldOut(0.2, 3)
    train, held_out = prepare(write_documents(tmp_path / "a.jsonl", TEXTS), tmp_path, hold_out=hold_out)
    assert len(tokenized) == len(TEXTS)
    assert collections.Counter(documents_in(held_out)) == tokens_of(filter(hold_out.draws, TEXTS))
    assert collections.Counter(documents_in(train) + documents_in(held_out)) == tokens_of(TEXTS)


def test_an_epoch_shows_each_example_once_in_windows_that_do_not_depend_on_the_length(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", TEXTS)

    def windows(max_length, seed=0, epoch=0):
        examples = examples_of(path, tmp_path, max_length)
        positions = np.arange(len(examples.store))
        ids = examples.shuffled(positions, seed, epoch)
        assert sorted(ids) == positions.tolist()
        assert np.concatenate(
            [examples.shuffled(own, seed, epoch) for own in np.array_split(positions, 7)]
        ).tolist() == [*ids]
        shards = np.zeros_like(ids)
        for number, rows, _ in examples.store.by_shard(ids):
            shards[rows] = number
        assert np.mean(shards[1:] != shards[:-1]) > 0.4
        last_seen = {number: place for place, number in enumerate(shards)}
        ends = np.flatnonzero(np.maximum.accumulate([last_seen[number] for number in shards]) == positions)
        return [set(window) for window in np.split(shards, ends[:-1] + 1)]

    usual = windows(32)
    assert (len(usual) > 2, max(map(len, usual))) == (True, streamed_store.WINDOW_SHARDS)
    assert windows(48) == usual
    assert windows(32, seed=1) != usual != windows(32, epoch=1)


@pytest.mark.parametrize("pattern", ["shards/*", "*/store.json", "names/*", "*/*"])
@pytest.mark.parametrize("damage", [lambda content: content[:-9] + bytes(9), lambda content: b""])
def test_whatever_is_damaged_is_made_again(tmp_path, pattern, damage):
    path = write_documents(tmp_path / "a.jsonl", TEXTS[:100])
    sound = examples_of(path, tmp_path)
    expected = contents(sound), documents_in(sound)
    for file in sound.store.folder.parent.glob(pattern):
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(damage(content))
    mended = examples_of(path, tmp_path)
    assert (contents(mended), documents_in(mended)) == expected


def test_a_begun_run_keeps_what_its_code_prepared(tmp_path, monkeypatch, tokenized):
    path = write_documents(tmp_path / "a.jsonl", TEXTS[:100])
    first = prepare(path, tmp_path, hold_out=HoldOut(0.2, 0))
    monkeypatch.setattr(store, "preparing_code", lambda: "mended")
    tokenized.clear()
    resumed = prepare(path, tmp_path, hold_out=HoldOut(0.2, 0), begun=first[0].store.folder.name)
    assert ([own.store.folder for own in resumed], tokenized) == ([own.store.folder for own in first], [])
    new, _ = prepare(path, tmp_path, hold_out=HoldOut(0.2, 0))
    assert (new.store.fingerprint, len(tokenized)) == (first[0].store.fingerprint, 100)


def test_a_cache_that_is_read_only_serves_what_it_has(tmp_path, monkeypatch):
    def refuse(path, *_):
        raise PermissionError(13, "Permission denied", str(path))

    path = write_documents(tmp_path / "a.jsonl", TEXTS)
    expected = contents(examples_of(path, tmp_path))
    monkeypatch.setattr("tfbert.files.replacing", refuse)
    monkeypatch.setattr("tfbert.locks.lock", refuse)
    assert contents(examples_of(shutil.copy(path, tmp_path / "b.jsonl"), tmp_path)) == expected
    with pytest.raises(UserError, match=r"Permission denied.*--cache-dir"):
        examples_of(path, tmp_path, 48)


def test_a_corpus_without_pairs_is_warned_of_before_it_has_been_read(tmp_path, caplog):
    caplog.set_level("WARNING", "tfbert")
    path = write_documents(tmp_path / "a.jsonl", [f"{one} {other} ba be bi." for one in WORDS for other in WORDS[:9]])
    path.write_text(path.read_text() + "{\n")
    with pytest.raises(UserError, match="not a JSON"):
        examples_of(path, tmp_path)
    assert "goes on as it begins, it will be refused" in caplog.text
