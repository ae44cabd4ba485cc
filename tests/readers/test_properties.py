"""Whatever a standard writer writes is read back, and no damage gives anything but a message."""

import contextlib
import csv
import io
import json

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.readers.forms import CLEAN, read, workbook
from tfbert.errors import UserError
from tfbert.readers import corpus, lines

in_one_folder = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
TEXTS = st.text("ab \n\t,;|\"'é中\u2028", min_size=1, max_size=12).filter(lambda text: text == text.strip())
ROWS = st.lists(st.tuples(TEXTS, st.sampled_from(["x", "y, z", "NA"])), min_size=1, max_size=6)


@in_one_folder
@given(ROWS, st.sampled_from(",;|\t"), st.booleans(), st.sampled_from(["", "Title\n\n"]), st.sampled_from([1, -1]))
def test_what_pythons_csv_writes_is_read_back(tmp_path, rows, delimiter, quote_all, title, order):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows(row[::order] for row in [("text", "label"), *rows])
    (path := tmp_path / "a.csv").write_bytes((title + text.getvalue()).encode())
    # A cell with both a tab and a line break can make two sound rows of plain TSV.
    is_ambiguous = delimiter == "\t" and any("\n" in text and "\t" in text for text, _ in rows)
    found = read("classify", path, **({"quoted_tsv": True} if is_ambiguous else {}))
    assert found == ([(text, None, label) for text, label in rows], 0)


@in_one_folder
@given(st.lists(st.text('ab ,"', min_size=1, max_size=8), max_size=6))
def test_quotes_in_glues_kind_of_tsv_stay(tmp_path, texts):
    texts = [*texts, 'a "fine" film']
    (path := tmp_path / "a.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [text for text, *_ in read("classify", path)[0]] == texts


@settings(in_one_folder, max_examples=15)
@given(ROWS)
def test_what_openpyxl_writes_is_read_back(tmp_path, rows):
    path = workbook(tmp_path / "a.xlsx", data=[("text", "label"), *rows])
    assert read("classify", path) == ([(text, None, label) for text, label in rows], 0)


@in_one_folder
@given(st.lists(st.text(max_size=9), max_size=4), st.sampled_from(["lines", None, 1]), st.booleans())
def test_what_json_writes_is_read_back(tmp_path, texts, layout, escaped):
    records = [{"text": text} for text in texts]
    if layout == "lines":
        content = "\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    else:
        content = json.dumps(records, indent=layout, ensure_ascii=escaped)
    (path := tmp_path / "a.json").write_text(content)
    assert read("corpus", path) == ([(text, True) for text in texts], 0)


WORDS = st.tuples(st.text('a#"é\xa0-', min_size=1, max_size=3), st.sampled_from(["O", "B-X", "I-X"]))


@in_one_folder
@given(st.lists(st.lists(WORDS, min_size=1, max_size=4), max_size=4), st.sampled_from([" ", "\t", "  ", " NN "]))
def test_conll_is_read_back(tmp_path, sentences, between):
    (path := tmp_path / "a").write_text("\n\n".join("\n".join(map(between.join, words)) for words in sentences))
    assert read("tag", path)[0] == [tuple(map(list, zip(*words, strict=True))) for words in sentences]


@in_one_folder
@given(st.text("ab. é。\r\n", max_size=80), st.sampled_from(["utf-8", "utf-16"]))
@example("a" * 12 + "\r\nb\r\n" + "a" * 13, "utf-8")  # A piece ends between CR and LF, and one with the file.
def test_where_the_pieces_end_changes_nothing(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "PASSAGE_CHARACTERS", 12)
        whole, _ = read("corpus", path)
        patch.setattr(lines, "PIECE_CHARACTERS", 13)
        assert read("corpus", path)[0] == whole


EDITS = st.lists(
    st.tuples(
        st.integers(0, 300),
        st.integers(0, 9),
        st.binary(max_size=3) | st.sampled_from([*map(str.encode, '"\n\t,[]{}²')]),
    ),
    max_size=4,
)


@pytest.mark.parametrize("name", CLEAN)
@in_one_folder
@given(edits=EDITS, skip=st.booleans())
@example(edits=[], skip=False)
def test_damage_gives_sound_text_or_a_message(tmp_path, name, edits, skip):
    kind, text, _ = CLEAN[name]
    content = bytearray(text.encode())
    for place, length, new in edits:
        place %= len(content) + 1
        content[place : place + length] = new
    (path := tmp_path / name).write_bytes(content)
    with contextlib.suppress(UserError):
        found = repr(read(kind, path, skip_bad_records=skip))
        assert "\\udc" not in found
        assert "\\x00" not in found
