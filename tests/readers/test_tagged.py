"""Tagged words as corpora publish them."""

import json
import logging

import pytest

from tests.readers.forms import read, workbook
from tfbert.config import TagSettings
from tfbert.console import recording
from tfbert.errors import UserError
from tfbert.scoring.entities import find_entities
from tfbert.tasks import Tag

SENTENCES = [(["Mira", "Holt", "sails"], ["B-PER", "I-PER", "O"]), (["#ferry", "to", "Brill"], ["O", "O", "B-LOC"])]
ROWS = [(number, *pair) for number, sentence in enumerate(SENTENCES) for pair in zip(*sentence, strict=True)]


def blocks(line, comment=""):
    return "\n".join(
        comment
        + "".join(line.format(n, word, tag) + "\n" for n, (word, tag) in enumerate(zip(*sentence, strict=True), 1))
        for sentence in SENTENCES
    )


def table(header, line):
    return header + "".join(line.format(*row) + "\n" for row in ROWS)


NUMBERED = {"word_column": "2", "tag_column": "3"}
FILES = {
    "comment with tabs": ("a.tsv", blocks("{}\t{}\t{}\tO", "#\tsource\t[2020-01-01]\t\n"), NUMBERED),
    "comment as wide as a word": ("a.tsv", blocks("{}\t{}\t{}", "#\tsource\t[2020-01-01]\n"), NUMBERED),
    "comment with its sentence": ("a.tsv", blocks("{1}\t{2}", "## id-7\tThe <sentence:X> itself\n"), {}),
    "comment among spaces": ("a.txt", blocks("{1} {2}", "# id 7\n# monday\n"), {}),
    "ids": ("a.tsv", table("sentence_id\twords\tlabels\n", "{}\t{}\t{}"), {}),
    "ids, by number": ("a.csv", table("sentence_id,words,labels\n", "{},{},{}"), NUMBERED),
    "ids, by name": ("a.csv", table("Title\n\nTag;Token;Sent ID\n", "{2};{1};{0}"), {"tag_column": "tag"}),
    "ids last, and empty rows": ("a.csv", table("tag,word,sentence\n", "{2},{1},{0}\n,,"), {}),
    "ids without a header": ("a.tsv", table("", "{}\t{}\t{}"), NUMBERED),
    "an id at each first word": (
        "a.csv",
        "Sentence #,Word,POS,Tag\n"
        "S 1,Mira,N,B-PER\n,Holt,N,I-PER\n,sails,V,O\nS 2,#ferry,N,O\n,to,P,O\n,Brill,N,B-LOC\n",
        {},
    ),
    "empty rows": ("a.csv", "word,tag\n" + blocks("{1},{2}").replace("\n\n", "\n,\n"), {}),
    "ids in JSON": (
        "a.jsonl",
        "\n".join(json.dumps(dict(zip(("sentence_id", "words", "labels"), row, strict=True))) for row in ROWS),
        {},
    ),
    "ids that are names": ("a.csv", table("word,tag,id\n", "{1},{2},s{0}"), {}),
    "documents' ids": ("a.csv", "doc_id,word,tag\n" + blocks("d,{1},{2}"), {}),
    "the sentence beside each word": ("a.csv", table("sentence_id,text,word,tag\n", "{0},a b,{1},{2}"), {}),
    "numbered comments": ("a.txt", blocks("{1} {2}", "#1\n"), {}),
    "comment in capitals": ("a.tsv", blocks("{1}\t{2}", "#\tCNN\n"), {}),
    "chunks before": ("a.txt", blocks("{1} NN B-NP {2}"), {}),
    "chunks after": ("a.txt", blocks("{1} {2} B-NP"), {}),
    "zero for O": ("a.txt", blocks("{1} {2}").replace(" O", " 0"), {}),
}


@pytest.mark.parametrize("layout", FILES)
def test_every_layout_gives_the_same_sentences(tmp_path, layout):
    name, text, settings = FILES[layout]
    (path := tmp_path / name).write_text(text)
    assert read("tag", path, **settings) == (SENTENCES, 0)


def test_a_damaged_line_of_a_word_such_as_a_hashtag_is_no_comment(tmp_path):
    (path := tmp_path / "a.txt").write_text(blocks("{1} {2}").replace("#ferry O", "#ferry O O"))
    with pytest.raises(UserError, match="line 5: 3 columns"):
        read("tag", path)


@pytest.mark.parametrize("header", ["", "word\ttag\tpos\n"])
def test_tags_before_the_parts_of_speech_are_found(tmp_path, header):
    tags = ["PER", "PER", "LOC"] if header else ["b-per", "i-per", "o"]
    (path := tmp_path / "a.tsv").write_text(header + "".join(f"#New York\t{tag}\tNN\n" for tag in tags))
    assert read("tag", path) == ([(["#New York"] * 3, tags)], 0)


def test_a_workbook_with_a_row_for_each_word(tmp_path):
    assert read("tag", workbook(tmp_path / "a.xlsx", data=[("Sentence", "Word", "Tag"), *ROWS])) == (SENTENCES, 0)


@pytest.mark.parametrize("blank", [" \tI-LOC", "\tI-LOC", "  I-LOC"])
def test_a_space_or_nothing_can_be_a_word(tmp_path, blank):
    (path := tmp_path / "a.tsv").write_text(f"새\tB-LOC\n{blank}\n길\tI-LOC\n\n가\tO\n")
    assert read("tag", path) == ([(["새", "", "길"], ["B-LOC", "I-LOC", "I-LOC"]), (["가"], ["O"])], 0)


@pytest.mark.parametrize("inner", ["O", "B-LOC"])
def test_of_two_layers_of_entities_the_user_chooses(tmp_path, inner):
    (path := tmp_path / "a.tsv").write_text(blocks("{1}\t{2}\tO").replace("I-PER\tO", f"I-PER\t{inner}"))
    with pytest.raises(UserError, match=r"columns 2 and 3 could each be the tags\. Give --tag-column"):
        read("tag", path, skip_bad_records=True)
    assert read("tag", path, tag_column="2") == (SENTENCES, 0)


def test_a_last_layer_that_has_the_most_entities_is_taken_with_a_warning(tmp_path):
    (path := tmp_path / "a.tsv").write_text(blocks("{1}\tO\t{2}").replace("O\tI-PER", "B-LOC\tI-PER"))
    with recording() as messages:
        assert read("tag", path) == (SENTENCES, 0)
    assert [level for level, text in messages if "columns 2 and 3" in text] == [logging.WARNING]


def test_a_table_of_texts_is_no_table_of_words(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\nthe soup was far too salty,food\n")
    with pytest.raises(UserError, match="holds sentences"):
        read("tag", path)
    path.write_text(table("sentence_id,word\n", "{},{}"))
    with pytest.raises(UserError, match="no column for the tags"):
        read("tag", path)


SPELLINGS = [
    "PER PER PER O LOC ORG",
    "person-actor person-actor person-actor O b other-x",
    "b-per i-per i-per o b-loc b-org",
    "PER_B PER_I PER_I - LOC_B ORG_B",
    "PER-B PER-I PER-E O LOC-S ORG-S",
    "B:PER I:PER I:PER O B:LOC B:ORG",
    "B-PER M-PER E-PER O W-LOC W-ORG",
    "B-PER I-PER I-PER _ B-LOC B-ORG",
    "I-PER I-PER E-PER O E-LOC E-ORG",
    "E-MAIL E-MAIL E-MAIL Other loc org",
    "Begin-PER Inside-PER Inside-PER OTHER Begin-LOC Begin-ORG",
    "B I E O S S",
    "B I L O U U",
    "B I I O B B",
]


def tags_read(path, tags, task):
    path.write_text("".join(f"ba {tag}\n" for tag in tags.split()))
    [sentence] = task.read([path])
    return sentence.tags


@pytest.mark.parametrize("tags", SPELLINGS)
def test_every_spelling_of_a_scheme_gives_the_same_entities(tmp_path, tags):
    found = tags_read(tmp_path / "a", tags, Tag())
    assert [entity[1:] for entity in find_entities(found)] == [(0, 2), (4, 4), (5, 5)]
    assert {tag[0] for tag in found} == {"B", "I", "O"}
    assert tags_read(tmp_path / "a", tags, Tag(TagSettings(keep_tags=True))) == tags.split()


@pytest.mark.parametrize("tags", ["DET NOUN NOUN VERB", "n n v b e u o", "O V D A N N P N"])
def test_parts_of_speech_stay_as_they_are(tmp_path, tags):
    assert tags_read(tmp_path / "a", tags, Tag()) == tags.split()


def test_a_model_that_learnt_plain_tags_is_scored_on_them(tmp_path):
    task = Tag().with_head(Tag.head_type(labels=("O", "PER")))
    assert tags_read(tmp_path / "a", "PER PER O", task) == ["PER", "PER", "O"]
