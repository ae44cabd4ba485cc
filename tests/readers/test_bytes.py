"""However a file was saved or packed, each reader finds the same in it."""

import bz2
import codecs
import gzip
import io
import lzma
import tarfile

import pyarrow
import pytest

from tests.readers.forms import CLEAN, TEXT, read
from tfbert.config import ReadingSettings
from tfbert.console import recording
from tfbert.errors import UserError
from tfbert.migrations import rules_of
from tfbert.readers import lines
from tfbert.readers.reading import Reading
from tfbert.text import Vocabulary
from tfbert.text.vocabulary import SPECIAL_TOKENS


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


PZSTD_FRAME = b"\x50\x2a\x4d\x18\x04\0\0\0" + bytes(4)  # A frame to skip, with which pzstd begins a file.


FORMS = {
    "plain": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "unended": lambda text: text.rstrip().encode("cp1252"),
    "blank-end": lambda text: f"{text}\n\n".encode(),
    "GZ": lambda text: gzip.compress(text.encode("utf-16")),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("cp1252")),
    "zst": lambda text: PZSTD_FRAME + zstd(text[:9].encode()) + zstd(text[9:].encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_reader_takes_every_form(tmp_path, form):
    (folder := tmp_path / "dé jà [vu]").mkdir()
    for name, (kind, text, expected) in CLEAN.items():
        packed = f".{form}" if form in ("GZ", "bz2", "xz", "zst") else ""
        (path := folder / f"{name.upper()}{packed}").write_bytes(FORMS[form](text))
        ending = {"utf-16": "\r\n", "windows": "\r\n", "cr": "\r"}.get(form, "\n")
        kept = [(cell.replace("\n", ending), *rest) for cell, *rest in expected] if name == "a.csv" else expected
        assert read(kind, path) == (kept, 0), name
    tokens = (*SPECIAL_TOKENS, "café", "", "##s")
    (path := folder / f"vocab.txt{packed}").write_bytes(FORMS[form]("\n".join(tokens) + "\n"))
    assert Vocabulary.from_file(path).tokens == tokens


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zstd])
def test_a_download_that_was_cut_off_is_refused_even_when_skipping(tmp_path, pack):
    (path := tmp_path / "a").write_bytes(pack("".join(f"Line {n}.\n" for n in range(20_000)).encode())[:-9])
    with pytest.raises(UserError, match="Cannot read"):
        read("corpus", path, skip_bad_records=True)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [lines.PIECE_CHARACTERS - 1, lines.SAMPLE_BYTES - len(TEXT) - 20])
def test_the_first_accent_may_stand_anywhere_in_the_sample(tmp_path, encoding, before):
    text = "a" * (before - len(" Zo")) + f" {TEXT}"
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert "".join(text for text, _ in read("corpus", path)[0]) == text


@pytest.mark.parametrize("skip", [False, True])
def test_beyond_a_sample_of_ascii_a_file_is_utf_8_or_needs_its_encoding(tmp_path, skip):
    start = ("a" * 1023 + "\n") * (lines.SAMPLE_BYTES // 1024 + 1)
    (path := tmp_path / "a.txt").write_bytes(f"{start}{TEXT}\n".encode())
    assert read("corpus", path)[0][-1] == (TEXT, False)
    path.write_bytes(f"{start}{TEXT}\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"a\.txt, line 1026: not UTF-8 text \(invalid .* --encoding"):
        read("corpus", path, skip_bad_records=skip)
    assert read("corpus", path, encoding="windows-1252")[0][-1] == (TEXT, False)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("windows-1251", "Это был хороший фильм."),
        ("shift_jis", "とても良い映画でした。"),
        ("gbk", "这是一部很好的电影。"),
        ("windows-1250", "Był to bardzo ładny film, mogą państwo."),
        ("mac-roman", "Le café était très bon, mais le thé était déjà froid à côté de la fenêtre."),
        ("cp850", "Die Größe der Äpfel ist schön, aber für Käufer wäre es früher günstiger gewesen."),
        ("windows-1254", "Bugün dışarı çıktık."),
    ],
)
def test_other_encodings_are_read_with_a_warning_unless_they_are_given(tmp_path, encoding, text):
    (path := tmp_path / "a.txt").write_bytes(f"First.\n{text}\n".encode(encoding))
    with recording() as messages:
        assert read("corpus", path)[0][1] == (text, False)
    assert ["give --encoding" in message for _, message in messages] == [True]
    assert read("corpus", path, encoding="latin-1")[0][1][0] == text.encode(encoding).decode("latin-1")
    assert read("corpus", path, encoding=encoding)[0][1] == (text, False)
    path.write_text(text)
    with recording() as messages:
        assert read("corpus", path, encoding="latin-1")[0] == [(text.encode().decode("latin-1"), True)]
    assert "looks like UTF-8" in messages[0][1]


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "cp850"])
def test_a_few_accents_are_not_drowned_by_english(tmp_path, encoding):
    english = "The card has still not come, and I would like to know where it is.\n" * 400
    german = "Die Größe der Äpfel ist schön, aber für Käufer wäre es früher günstiger gewesen."
    (path := tmp_path / "a.txt").write_bytes(f"{english}{german}\n{english}".encode(encoding))
    assert read("corpus", path)[0][400] == (german, False)


@pytest.mark.parametrize(
    ("before", "message"), [(2, "is damaged UTF-8.*--encoding"), (1000, "line 1002: not UTF-8.*Mend this line")]
)
def test_a_damaged_byte_in_utf_8_stops_the_command(tmp_path, before, message):
    line = "Это был хороший фильм.,a\n".encode()
    (path := tmp_path / "a.csv").write_bytes(b"text,label\n" + line * before + line[1:] + line)
    with pytest.raises(UserError, match=message):
        read("classify", path)
    with pytest.raises(UserError, match=f"line {before + 2}: not UTF-8"):
        read("classify", path, encoding="utf-8")


@pytest.mark.parametrize("kind", ["corpus", "classify"])
@pytest.mark.parametrize(
    "text",
    [
        "Die Größe der Äpfel ist schön, aber für Käufer wäre es früher günstiger gewesen.",
        "Příliš žluťoučký kůň běžel přes pole a zastavil se až u řeky.",
        "El niño comió una manzana después de la reunión.",
    ],
)
def test_utf_8_with_an_early_damaged_byte_is_not_taken_for_an_old_encoding(tmp_path, kind, text):
    row = f'"{text}",a\n'.encode()
    (path := tmp_path / "a.csv").write_bytes(b"text,label\n" + row + b"caf\xe9,b\n" + row * 20)
    with pytest.raises(UserError, match=r"is damaged UTF-8.*--encoding"):
        read(kind, path)
    assert lines.first_piece(path, Reading(ReadingSettings(), rules=rules_of({"rules": 3})))[0].text == "text,label"


def test_a_toss_up_between_encodings_shows_both_readings(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(("a" * 200 + "’é").encode("cp1252"))
    with pytest.raises(UserError, match=r"CP1252: 'a+’é', or as MAC-ROMAN: 'a+íÈ'.*--encoding"):
        read("corpus", path)


def test_a_file_of_mixed_encodings_never_passes_silently(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(f"{TEXT}\n".encode("cp1252") * 9 + "café\n".encode())
    with recording() as messages:
        read("corpus", path)
    assert ["give --encoding" in message for _, message in messages] == [True]


@pytest.mark.parametrize("name", ["utf-7", "hex", "unicode_escape", "nonsense", "a\0"])
def test_an_encoding_that_cannot_work_is_refused(name):
    with pytest.raises(UserError, match="--encoding must"):
        ReadingSettings(encoding=name)


def test_a_tar_archive_is_named(tmp_path):
    with tarfile.open(path := tmp_path / "a.tgz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    with pytest.raises(UserError, match="is a tar archive"):
        read("corpus", path)
