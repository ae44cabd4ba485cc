"""Pairs, triplets and scored pairs in their usual forms."""

import pytest

from tfbert.config import EmbedSettings
from tfbert.errors import UserError
from tfbert.items.pairs import read_pairs
from tfbert.readers.reading import Reading


def read(tmp_path, name, content, allow_alone=False, **flags):
    (path := tmp_path / name).write_text(content)
    settings = EmbedSettings(**flags)
    return [(*pair.texts, pair.score) for pair in read_pairs([path], settings, Reading(settings), allow_alone)]


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("a.csv", "id,Question,Answer\n1,q,a\n", {}, [("q", "a", None)]),
        ("a.csv", "negative_2,positive,anchor,negative_1\nm,p,a,\n", {}, [("a", "p", "m", None)]),
        ("a.jsonl", '{"query":"q","pos":["a","b"],"neg":["n"]}', {}, [("q", "a", "n", None), ("q", "b", "n", None)]),
        ("a.csv", "sent0,sent1,hard_neg\na,b,c\n", {}, [("a", "b", "c", None)]),
        ("a.csv", "sentence1;sentence2;score\na;b;3,5\n", {}, [("a", "b", 3.5)]),
        ("a.csv", "question1,question2,is_duplicate\na,b,1\nc,d,0\n", {}, [("a", "b", 1), ("c", "d", 0)]),
        ("a.csv", "text1,text2,label\na,b,2\nc,d,0.5\n", {}, [("a", "b", 2), ("c", "d", 0.5)]),
        ("a.csv", "text1,text2,label\na,b,2\n", {"score_column": "label"}, [("a", "b", 2)]),
        (
            "a.tsv",
            "x\tq\ta\nx\tr\tb\n",
            {"anchor_column": "2", "positive_column": "3"},
            [("q", "a", None), ("r", "b", None)],
        ),
        ("a.csv", "mine,answer\nq,a\n", {"anchor_column": "mine"}, [("q", "a", None)]),
        ("a.csv", "query,pos,neg\nq,\"['a', 'b']\",[]\n", {}, [("q", "a", None), ("q", "b", None)]),
        ("a.csv", "query,pos\nq,['tis the dogs']'\n", {}, [("q", "['tis the dogs']'", None)]),
        ("a.csv", "query,pos\nq,\"['a' 'b'\n 'c']\"\n", {}, [("q", text, None) for text in "abc"]),
        ("a.jsonl", '{"query":"q","answer":["a","b","c"],"labels":[0,1,0]}', {}, [("q", "b", "a", "c", None)]),
        ("a.csv", "query,answer,label\nq,['a' 'b'],[1 0]\n", {}, [("q", "a", "b", None)]),
        ("a.jsonl", '{"query":"q","answer":["a","b"],"scores":[1,0.5]}', {}, [("q", "a", 1), ("q", "b", 0.5)]),
        ("a.csv", "title,body,score\na,b,7\n", {"ignore_scores": True}, [("a", "b", None)]),
        ("a.csv", "query,pos,neg1,neg2\nq,a,m,n\n", {"max_negatives": 1}, [("q", "a", "m", None)]),
        ("a.jsonl", '{"query":"q"}\n{"query":"r","pos":"a"}', {"allow_alone": True}, [("q", None), ("r", "a", None)]),
        ("a.txt", "q\ta\n", {"allow_alone": True, "anchor_column": "1", "positive_column": "2"}, [("q", "a", None)]),
        ("a.csv", "text\none\n", {"allow_alone": True, "anchor_column": "q", "positive_column": "a"}, [("one", None)]),
        ("a.txt", "one, two\n\nthree\n", {"allow_alone": True}, [("one, two", None), ("three", None)]),
        ("a.csv", "id,text\n1,one\n", {"allow_alone": True}, [("one", None)]),
    ],
)
def test_usual_forms(tmp_path, name, content, flags, expected):
    assert read(tmp_path, name, content, **flags) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("premise,hypothesis,label\na,b,0\nc,d,2\n", "line 3: 'label' holds '2', which may be a class"),
        ("premise,hypothesis,label\na,b,neutral\n", "may be a class"),
        ("anchor,positive\na,b\nc,\n", "line 3: 'positive' is empty"),
        ("anchor,positive,negative,score\na,b,c,1\n", "either negatives or a score"),
        ("query,pos,neg\n1,51,52\n2,52,53\n", "look like ids"),
        ("query,answer,labels\nq,['a' 'b'],[0 0]\n", "no text of 'answer' has a 1"),
        ("query,answer,labels\nq,['a' 'b'],[1]\n", "1 numbers for the 2 texts"),
        ("left,right\na,b\n", "Give --anchor-column and --positive-column"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, "a.csv", content)
