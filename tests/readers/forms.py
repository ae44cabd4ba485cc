"""Every reader behind one interface, with a small clean file for each."""

import json

import openpyxl

from tfbert.config import ClassifySettings, CorpusSettings, EmbedSettings, ReadingSettings, TagSettings
from tfbert.items.labelled import read_labelled
from tfbert.items.pairs import read_pairs
from tfbert.items.questions import read_questions
from tfbert.items.tagged import read_tagged
from tfbert.readers.corpus import read_corpus
from tfbert.readers.reading import Reading

TEXT = "Zoë’s café is in the old town – she calls it “naïve” and the others agree"


def read(kind, path, **settings):
    """What the file holds, and how many bad records were skipped."""
    if kind == "corpus":
        reading = Reading(settings := CorpusSettings(**settings))
        found = [tuple(passage) for passage in read_corpus([path], settings, reading)]
    elif kind in ("classify", "regress"):
        reading = Reading(settings := ClassifySettings(regression=kind == "regress", **settings))
        found = [item[1:4] for item in read_labelled([path], settings, reading)]
    elif kind == "pairs":
        reading = Reading(settings := EmbedSettings(**settings))
        found = [pair[1:] for pair in read_pairs([path], settings, reading)]
    elif kind == "tag":
        reading = Reading(settings := TagSettings(keep_tags=True, **settings))
        found = [item[1:] for item in read_tagged([path], settings, reading)]
    else:
        reading = Reading(ReadingSettings(**settings))
        found = [item[:4] for item in read_questions([path], reading=reading)]
    return found, reading.skipped


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


_QUESTION = {"id": "a", "question": "Who?", "answers": [{"text": "Zoë", "answer_start": 0}]}
_NESTED = {"data": [{"paragraphs": [{"context": TEXT, "qas": [_QUESTION]}]}]}
CLEAN = {  # By file name: the reader, the content, and what must be found.
    "a.txt": ("corpus", f"One.\n{TEXT}\n\nTwo.\n", [("One.", True), (TEXT, False), ("Two.", True)]),
    "a.jsonl": ("corpus", f'{{"text": "One."}}\n{{"text": "{TEXT}"}}\n', [("One.", True), (TEXT, True)]),
    "a.csv": ("classify", f'text,label\n"a,\nb",x\n{TEXT},é\n', [("a,\nb", None, "x"), (TEXT, None, "é")]),
    "a.tsv": ("regress", f'text\tscore\n"a\t1\n{TEXT}\t0,5\n', [('"a', None, "1.0"), (TEXT, None, "0.5")]),
    "a.conll": ("tag", "a O\n\nRenée B-PER\ncafé O\n", [(["a"], ["O"]), (["Renée", "café"], ["B-PER", "O"])]),
    "a.json": ("qa", json.dumps(_NESTED, indent=1, ensure_ascii=False) + "\n", [("a", "Who?", TEXT, [("Zoë", 0)])]),
}
