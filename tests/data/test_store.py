import ast
import io
import json
import os
import shutil
import tokenize
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support import VOCABULARY, toy_text
from tfbert import files, streams
from tfbert.data import Store, store
from tfbert.data.store import Shard
from tfbert.errors import UserError
from tfbert.tasks import Pretraining
from tfbert.tasks.pretraining import corpus, cutting

PACKAGE = Path(files.__file__).parent


class Source:
    def __init__(self, folder):
        self.path, self.cache, self.builds = folder / "input.txt", folder / "cache", 0
        self.path.write_text("abc")

    def shards(self, work=None):
        self.builds += 1
        yield Shard({"lengths": np.int32([3, 5]), "extra": np.uint8([1, 2, 3])}, {"n": 1, "each": np.array([1, 2])})
        yield Shard({"lengths": np.int32([3])}, {"n": 2, "each": np.array([0, 1])})

    def prepare(self, recipe="recipe", build=None):
        return Store.prepare([self.path], recipe, build or self.shards, self.cache)


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path)


def test_holds_what_was_built(source):
    store = source.prepare()
    assert (len(store), store.totals) == (3, {"n": 3, "each": [1, 3]})
    assert store.histogram.tolist() == [0, 0, 0, 2, 0, 1]
    assert store.lengths(np.array([2, 1, 0, 1])).tolist() == [3, 5, 3, 5]
    assert store.shard(0)["extra"].tolist() == [1, 2, 3]


def test_is_built_once_for_each_content_and_recipe(source):
    with ThreadPoolExecutor(4) as pool:
        assert len({store.fingerprint for store in pool.map(source.prepare, ["recipe"] * 4)}) == 1
    source.path = source.path.rename(source.path.with_name("moved.txt"))
    source.prepare()
    assert source.builds == 1
    source.prepare("another recipe")
    source.path.write_text("abd")
    source.prepare()
    assert source.builds == 3


def test_a_large_file_that_changes_under_the_same_size_and_time_is_noticed(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(b"a" * 2**24)
    before, status = files.remembered_digest(path, tmp_path), path.stat()
    path.write_bytes(b"b" * 2**24)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != files.remembered_digest(path, tmp_path) == files.file_digest(path)


def test_a_crash_leaves_no_store_behind(source):
    def crash(_):
        yield next(source.shards())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        source.prepare(build=crash)
    assert len(source.prepare()) == 3


def test_input_that_changes_while_it_is_read_is_not_stored(source):
    def build(_):
        source.path.write_text("changed")
        return source.shards()

    with pytest.raises(UserError, match="changed while"):
        source.prepare(build=build)
    assert not list(source.cache.glob("stores/*/store.json"))


@pytest.mark.parametrize("checked_bytes", [0, 2**30])
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("shard-00000.safetensors", lambda content: b""),
        ("shard-00000.safetensors", lambda content: content[:-3] + bytes(3)),
        ("shard-00000.safetensors", lambda content: bytes(16) + content[16:]),
        ("store.json", lambda content: bytes(len(content))),
        ("store.json", lambda content: content.replace(b'"checksum"', b'"checksun"')),
        ("store.json", lambda content: content.replace(b'"n": 3', b'"n": 4')),
    ],
)
def test_a_damaged_store_is_built_again_once(source, monkeypatch, name, damage, checked_bytes):
    monkeypatch.setattr(store, "_ALWAYS_CHECKED_BYTES", checked_bytes)
    path = source.prepare().folder / name
    path.write_bytes(damage(sound := path.read_bytes()))
    with ThreadPoolExecutor(4) as pool:
        assert [*map(len, pool.map(source.prepare, ["recipe"] * 4))] == [3] * 4
    assert (source.builds, path.read_bytes()) == (2, sound)


def test_other_code_or_another_extension_gets_a_new_store_and_a_begun_run_keeps_its_own(source, monkeypatch):
    first = source.prepare()
    monkeypatch.setattr(store, "preparing_code", lambda: "mended")
    assert (
        Store.prepare([source.path], "recipe", source.shards, source.cache, begun=first.folder.name).folder
        == first.folder
    )
    assert (source.prepare().fingerprint, source.builds) == (first.fingerprint, 2)
    source.path = source.path.rename(source.path.with_suffix(".csv"))
    assert (source.prepare().fingerprint, source.builds) == (first.fingerprint, 3)


def test_the_key_follows_the_code_that_prepares_data_and_nothing_else(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "tfbert", ignore=shutil.ignore_patterns("__pycache__"))

    def key_after(name, old, new):
        path = package / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
        return store.preparing_code.__wrapped__(package)

    usual = store.preparing_code()
    assert key_after("text/framing.py", '"""', '"""Other words.\n') == usual
    assert key_after("text/framing.py", "\nimport", "\n\n# It's a remark.\nimport") == usual
    assert key_after("data/plan.py", "WINDOW = ", "WINDOW = 2 * ") == usual
    assert key_after("text/tokenizer_json.py", '"##"', '"#@"') != usual
    (package / "readers").rename(package / "renamed")
    with pytest.raises(RuntimeError, match="readers is gone"):
        store.preparing_code.__wrapped__(package)


@pytest.mark.parametrize("folder", ["text", "readers", "tasks"])
def test_prose_is_what_pythons_parser_takes_for_comments_and_docstrings(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        source = path.read_text()
        owners = [
            node
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        ]
        docstrings = {(node.body[0].lineno, node.body[0].col_offset) for node in owners if ast.get_docstring(node)}
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        code = "".join(
            token.string for token in tokens if token.type != tokenize.COMMENT and token.start not in docstrings
        )
        assert "".join(store.without_prose(source).split()) == "".join(code.split()), path


def test_a_newer_format_is_refused(source):
    folder = source.prepare().folder
    (folder / "store.json").write_text(json.dumps({"format_version": store.FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="newer checkout"):
        source.prepare()


def test_pitfall_12_preparing_streams_into_shards_that_do_not_depend_on_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "SHARD_TOKENS", 10_000)
    monkeypatch.setattr(cutting, "CHARACTERS_AT_ONCE", 5_000)
    monkeypatch.setattr("tfbert.readers.parts.PART_BYTES", 2**14)
    monkeypatch.setattr("tfbert.data.duplicates._SORTED_AT_ONCE", 2000)
    monkeypatch.setattr("tfbert.readers.lines.SAMPLE_BYTES", 2**14)
    monkeypatch.setattr("sys.intern", str)  # pathlib interns names, and that table may grow by megabytes at any one.

    def prepare(documents, cores):
        for module in (streams, corpus):
            monkeypatch.setattr(module, "usable_cores", lambda: cores)
        path = tmp_path / f"{documents}.txt"
        path.write_text(toy_text(documents))
        tracemalloc.start()
        store = Pretraining().examples(path, VOCABULARY, 32, cache=str(tmp_path / f"cache-{cores}")).store
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return [b"".join(map(np.ndarray.tobytes, shard.values())) for shard in store.shards()], peak

    (on_one_core, _), (shards, small_peak), (many_shards, large_peak) = (
        prepare(2000, 1),
        prepare(2000, 4),
        prepare(40_000, 4),
    )
    assert shards == on_one_core
    assert len(many_shards) > 90
    # Keeping the larger corpus, be it only as tokens, would add all of this.
    assert large_peak - small_peak < sum(map(len, many_shards)) / 4
