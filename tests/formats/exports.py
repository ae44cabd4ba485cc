"""Writes texts as each tool exports them. A text is (text, class, spans), and a pair (anchor, positive, negative)."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def array(records):
    return json.dumps(list(records), ensure_ascii=False, indent=1)


def delimited(rows, delimiter):
    rows = list(rows)
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_browser(text, offset):
    return len(text[:offset].encode("utf-16-le")) // 2


def studio_spans(text, spans):
    return [
        {"start": as_browser(text, start), "end": as_browser(text, end), "text": text[start:end], "labels": [label]}
        for start, end, label in spans
    ]


def studio_answers(text, spans):
    return [{"start": start, "end": end, "text": text[start:end], "labels": ["Answer"]} for start, end, _ in spans[:1]]


def studio_task(text, *annotations):
    return {"id": 1, "data": {"body": text}, "annotations": list(annotations), "predictions": []}


def studio_result(**controls):
    return {"result": [{"from_name": name, "value": value} for name, values in controls.items() for value in values]}


def studio_rows(texts, cell):
    return ({"id": n, "text": text[0], "label": cell(*text), "annotator": 1, "annotation_id": n} for n, text in texts)


def words_and_tags(text, spans):
    start = 0
    for word in text.split(" "):
        tags = [f"{'B' if start == first else 'I'}-{label}" for first, end, label in spans if first <= start < end]
        yield word, tags[0] if tags else "O"
        start += len(word) + 1


def blocks(texts, line):
    sentences = (enumerate(words_and_tags(text, spans), 1) for text, _, spans in texts)
    return "\n".join("".join(line.format(n, *word) + "\n" for n, word in words) for words in sentences)


def brat(texts, _):
    files = {}
    for number, (text, _, spans) in enumerate(texts):
        marks = (f"T{n}\t{label} {start} {end}\t{text[start:end]}\n" for n, (start, end, label) in enumerate(spans))
        files |= {f"{number:03}.txt": text, f"{number:03}.ann": "".join(marks) + "#1\tAnnotatorNotes T1\tsure\n"}
    return files


def parquet(columns, **features):
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    return content.getvalue()


def class_label(names):
    return {"names": list(names), "_type": "ClassLabel"}


def parquet_classes(texts, _):
    names = sorted({label for _, label, _ in texts}, reverse=True)
    columns = {"text": [text for text, *_ in texts], "label": [names.index(label) for _, label, _ in texts]}
    return parquet(columns, label=class_label(names))


def parquet_tags(texts, _):
    words, tags = zip(*(zip(*words_and_tags(text, spans), strict=True) for text, _, spans in texts), strict=True)
    names = sorted({tag for own in tags for tag in own})
    numbers = [[names.index(tag) for tag in own] for own in tags]
    return parquet({"tokens": words, "ner_tags": numbers}, ner_tags={"feature": class_label(names), "_type": "List"})


def answer(text, spans):
    return [{"text": text[start:end], "answer_start": start} for start, end, _ in spans[:1]]


def mrqa(texts, _):
    def question(text, spans):
        detected = [{"text": text[start:end], "char_spans": [[start, end - 1]]} for start, end, _ in spans[:1]]
        return {"question": "What is it?", "answers": [], "detected_answers": detected}

    return json_lines(
        [{"header": {}}, *({"context": text, "qas": [question(text, spans)]} for text, _, spans in texts)]
    )


def beir(pairs, judgement, header=""):
    return {
        "queries.jsonl": json_lines({"_id": f"q{n}", "text": pair[0]} for n, pair in enumerate(pairs)),
        "corpus.jsonl": json_lines({"_id": f"d{n}", "title": "", "text": pair[1]} for n, pair in enumerate(pairs)),
        "qrels/train.tsv": header + "".join(judgement.format(n) + "\n" for n in range(len(pairs))),
    }


def ms_marco(pairs, _):
    return {
        "collection.tsv": "".join(f"{n}\t{pair[1]}\n" for n, pair in enumerate(pairs)),
        "queries.train.tsv": "".join(f"7{n}\t{pair[0]}\n" for n, pair in enumerate(pairs)),
        "qrels.train.tsv": "".join(f"7{n}\t0\t{n}\t1\n" for n in range(len(pairs))),
        "queries.dev.tsv": "9\tanother\n",
        "qrels.dev.tsv": "9\t0\t0\t1\n",
    }


def passages(*texts):
    return [{"title": "", "text": text, "passage_id": "7"} for text in texts]


def cats(label):
    return {name: float(name == label) for name in ("food", "trip", "thé")}


# By task, format and file name: what makes the content, or the files of a folder, from the items and a delimiter.
EXPORTS = {
    ("classify", "table", "a.csv"): lambda texts, by: delimited(({"text": t, "label": c} for t, c, _ in texts), by),
    ("classify", "fasttext", "a.txt"): lambda texts, _: "".join(f"__label__{c} {t}\n" for t, c, _ in texts),
    ("classify", "folders", "a"): lambda texts, _: {f"{c}/{n:03}.txt": t for n, (t, c, _) in enumerate(texts)},
    ("classify", "parquet", "a.parquet"): parquet_classes,
    ("classify", "prodigy", "a.jsonl"): lambda texts, _: json_lines(
        {"text": t, "options": [], "accept": [c], "answer": "accept", "_task_hash": n}
        for n, (t, c, _) in enumerate(texts)
    ),
    ("classify", "doccano", "a.jsonl"): lambda texts, _: json_lines(
        {"id": n, "text": t, "label": [c], "Comments": []} for n, (t, c, _) in enumerate(texts)
    ),
    ("classify", "doccano", "a.csv"): lambda texts, by: delimited(
        ({"id": n, "text": t, "label": c, "Comments": ""} for n, (t, c, _) in enumerate(texts)), by
    ),
    ("classify", "label-studio", "a.json"): lambda texts, _: array(
        studio_task(t, studio_result(topic=[{"choices": [c]}])) for t, c, _ in texts
    ),
    ("classify", "label-studio", "min.json"): lambda texts, _: array(studio_rows(enumerate(texts), lambda t, c, _: c)),
    ("classify", "label-studio", "a.csv"): lambda texts, by: delimited(
        studio_rows(enumerate(texts), lambda t, c, _: c), by
    ),
    ("classify", "spacy", "a.jsonl"): lambda texts, _: json_lines({"text": t, "cats": cats(c)} for t, c, _ in texts),
    ("classify", "dataturks", "a.json"): lambda texts, _: json_lines(
        {"content": t, "annotation": {"labels": [c]}} for t, c, _ in texts
    ),
    ("tag", "table", "a.json"): lambda texts, _: array(
        {"text": t, "entities": [{"name": t[a:b], "span": [a, b], "type": kind} for a, b, kind in spans]}
        for t, _, spans in texts
    ),
    ("tag", "table", "a.csv"): lambda texts, by: delimited(({"text": t, "spans": s} for t, _, s in texts), by),
    ("tag", "conll", "a.conll"): lambda texts, by: blocks(texts, "{1}\t{2}" if by == "\t" else "{1} NN {2}"),
    ("tag", "conllu", "a.conllu"): lambda texts, _: blocks(texts, "{}\t{}\t_\t{}\t_\t_\t0\troot\t_\tSpaceAfter=No"),
    ("tag", "parquet", "a.parquet"): parquet_tags,
    ("tag", "brat", "a"): brat,
    ("tag", "prodigy", "a.jsonl"): lambda texts, _: json_lines(
        {"text": t, "spans": [{"start": a, "end": b, "label": kind} for a, b, kind in spans], "answer": "accept"}
        for t, _, spans in texts
    ),
    ("tag", "doccano", "a.jsonl"): lambda texts, _: json_lines(
        {
            "id": n,
            "text": t,
            "label": [[as_browser(t, a), as_browser(t, b), kind] for a, b, kind in spans],
            "Comments": [],
        }
        for n, (t, _, spans) in enumerate(texts)
    ),
    ("tag", "label-studio", "a.json"): lambda texts, _: array(
        studio_task(t, studio_result(label=studio_spans(t, spans))) for t, _, spans in texts
    ),
    ("tag", "label-studio", "min.json"): lambda texts, _: array(
        studio_rows(enumerate(texts), lambda t, _, spans: studio_spans(t, spans))
    ),
    ("tag", "label-studio", "a.csv"): lambda texts, by: delimited(
        studio_rows(enumerate(texts), lambda t, _, spans: json.dumps(studio_spans(t, spans))), by
    ),
    ("tag", "spacy", "a.json"): lambda texts, _: array([t, {"entities": spans}] for t, _, spans in texts),
    ("tag", "spacy", "a.jsonl"): lambda texts, _: json_lines([t, {"entities": spans}] for t, _, spans in texts),
    ("tag", "spacy", "docs.jsonl"): lambda texts, _: json_lines(
        {"text": t, "spans": {"sc": [{"start": a, "end": b, "label": kind} for a, b, kind in spans]}}
        for t, _, spans in texts
    ),
    ("tag", "spacy", "tool.json"): lambda texts, _: json.dumps(
        {"classes": ["LOC"], "annotations": [[t, {"entities": spans}] for t, _, spans in texts]}
    ),
    ("tag", "dataturks", "a.json"): lambda texts, _: json_lines(
        {
            "content": t,
            "annotation": [
                {"label": span["labels"], "points": [span | {"end": span["end"] - 1}]}
                for span in studio_spans(t, spans)
            ],
        }
        for t, _, spans in texts
    ),
    ("qa", "squad", "a.json"): lambda texts, _: array(
        {"paragraphs": [{"context": t, "qas": [{"question": "What is it?", "answers": answer(t, spans)}]}]}
        for t, _, spans in texts
    ),
    ("qa", "mrqa", "a.jsonl"): mrqa,
    ("qa", "label-studio", "a.json"): lambda texts, _: array(
        studio_task(t, studio_result(answer=studio_answers(t, spans))) | {"data": {"text": t, "question": "What?"}}
        for t, _, spans in texts
    ),
    ("qa", "label-studio", "min.json"): lambda texts, _: array(
        row | {"question": "What?", "lead_time": 2}
        for row in studio_rows(enumerate(texts), lambda t, _, spans: studio_answers(t, spans))
    ),
    ("qa", "table", "a.csv"): lambda texts, by: delimited(
        ({"question": "What is it?", "context": t, "answers": answer(t, spans) or ""} for t, _, spans in texts), by
    ),
    ("embed", "table", "a.csv"): lambda pairs, by: delimited(
        ({"query": a, "pos": [p], "neg": [n]} for a, p, n in pairs), by
    ),
    ("embed", "dpr", "a.json"): lambda pairs, _: array(
        {"question": a, "positive_ctxs": passages(p), "negative_ctxs": passages(a), "hard_negative_ctxs": passages(n)}
        for a, p, n in pairs
    ),
    ("embed", "dpr", "a.jsonl"): lambda pairs, _: json_lines(
        {"query": a, "positive_passages": passages(p), "negative_passages": passages(n)} for a, p, n in pairs
    ),
    ("embed", "sentence-transformers", "lists.jsonl"): lambda pairs, _: json_lines(
        {"query": a, "answer": [n, p], "labels": [0, 1]} for a, p, n in pairs
    ),
    ("embed", "sentence-transformers", "tuples.csv"): lambda pairs, by: delimited(
        ({"query": a, "answer": p, "negative_1": n, "scores": "[0.9 0.2]"} for a, p, n in pairs), by
    ),
    ("embed", "beir", "a"): lambda pairs, by: beir(
        pairs, by.join(["q{0}", "d{0}", "1"]), by.join(["query-id", "corpus-id", "score\n"])
    ),
    ("embed", "trec", "marco"): ms_marco,
    ("embed", "trec", "a"): lambda pairs, by: beir(pairs, by.replace("|", " ").join(["q{0}", "0", "d{0}", "2"])),
}


def save(path, content, encoding="utf-8", newline="\n"):
    """Writes a file, or a folder of files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        for name, inner in content.items():
            save(path / name, inner, encoding, newline)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        path.write_text(content, encoding, newline=newline)
    return path
