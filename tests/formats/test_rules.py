"""Each tool's own rules: which texts count, what their labels are, and how their offsets are counted."""

import pytest

import tfbert
from tests.formats.exports import (
    array,
    class_label,
    json_lines,
    parquet,
    passages,
    save,
    studio_result,
    studio_spans,
    studio_task,
)
from tests.labelled import write_lines
from tfbert.config import ClassifySettings, TagSettings
from tfbert.console import recording
from tfbert.items.labelled import read_labelled
from tfbert.items.labels import ListedLabels
from tfbert.items.tagged import read_tagged
from tfbert.migrations import rules_of
from tfbert.readers.reading import Reading
from tfbert.tasks import Classify


@pytest.fixture
def inspect(tmp_path):
    return lambda task, name, content, **flags: tfbert.inspect(task, train=save(tmp_path / name, content), **flags)


def chose(*labels, **more):
    return studio_result(topic=[{"choices": list(labels)}]) | more


def test_label_studio_takes_one_annotation_of_a_task_and_counts_the_others(inspect):
    tasks = [
        studio_task("one", chose("a"), chose("b")),
        studio_task("two", chose("c", ground_truth=True), chose("b")),
        studio_task("three", chose("a", was_cancelled=True), chose("a", last_action="rejected")),
        studio_task("four") | {"predictions": [chose("a")]},
        studio_task("five", {"result": []}),
    ]
    found = inspect("classify", "a.json", array(tasks))
    assert (found["labels"], found["left_out"]) == ({"b": 1, "c": 1}, 5)
    assert found["left_out_as"]["annotated again"] == 2


def test_label_studios_rows_are_its_annotations_the_newest_first(inspect):
    text = "Oslo sells"
    rows = [
        {"id": 1, "text": text, "annotator": 1, "annotation_id": n, "label": studio_spans(text, [(0, 4, label)])}
        for n, label in ((10, "ORG"), (9, "LOC"))
    ]
    unopened = {"id": 2, "text": "Bergen", "annotator": None, "annotation_id": None}
    found = inspect("tag", "a.json", array([*rows, unopened]))
    assert (found["records"], found["labels"], found["left_out"]) == (1, {"ORG": 1}, 2)
    respelt = "ID,Text,Label,Annotator,Annotation Id\n1,so,a,1,4\n1,so,b,2,3\n2,no,c,1,5\n3,new,,,\n"
    assert inspect("classify", "a.csv", respelt)["labels"] == {"a": 1, "c": 1}


def test_label_studios_choices_may_be_several(inspect):
    spans = studio_spans("so", [(0, 2, "X")])
    cells = ["a, b", {"choices": ["a, b", "c"]}]
    rows = [{"id": n, "text": "so", "annotator": 1, "sentiment": cell, "label": spans} for n, cell in enumerate(cells)]
    assert inspect("classify", "a.json", array(rows))["labels"] == {"a, b": 2, "c": 1}


def test_label_studios_sorted_columns_do_not_show_which_class_was_imported(inspect):
    export = "annotation_id,annotator,id,label,sentiment,text\n1,1,1,old,a,so\n2,1,2,new,b,no\n"
    with pytest.raises(tfbert.UserError, match=r"'label' and in 'sentiment'\. Give --label-column"):
        inspect("classify", "a.csv", export)


def test_of_two_controls_with_classes_the_user_chooses(inspect):
    results = (studio_result(topic=[{"choices": ["a"]}], stars=[{"rating": stars}]) for stars in (1, 5))
    tasks = array(studio_task("so", result) for result in results)
    with pytest.raises(tfbert.UserError, match=r"topic, stars\. Give --label-column"):
        inspect("classify", "a.json", tasks)
    with pytest.raises(tfbert.UserError, match=r"has 'star'\. They have topic, stars"):
        inspect("classify", "a.json", tasks, label_column="star")
    assert inspect("classify", "a.json", tasks, label_column="stars", regression=True)["scores"]["most"] == 5


def test_a_quote_may_lack_its_line_break_or_show_that_crlf_counts_as_one(inspect):
    quoted = [("at New\nYork", 3, 11, "NewYork"), ("a\r\n\r\nto Oslo", 6, 10, "Oslo")]
    spans = ((text, {"start": a, "end": b, "text": quote, "labels": ["X"]}) for text, a, b, quote in quoted)
    found = inspect("tag", "a.json", array(studio_task(text, studio_result(label=[span])) for text, span in spans))
    assert found["examples"] == ["at [New\nYork](X)", "a\r\n\r\nto [Oslo](X)"]


def test_a_line_break_in_a_cell_counts_as_it_is(inspect):
    found = inspect("tag", "a.csv", b'text,label\r\n"a\r\nto Oslo","[{""start"": 6, ""end"": 10, ""label"": ""X""}]"')
    assert found["examples"] == ["a\r\nto [Oslo](X)"]


def test_offsets_that_fit_either_way_go_by_the_rest_of_the_file_or_by_the_flag(inspect):
    either = {"text": "😀ここはオスロです", "label": [[5, 8, "X"]]}
    browser = {"text": "😀 to Oslo now", "label": [[6, 10, "X"]]}
    assert inspect("tag", "a.jsonl", json_lines([either]))["examples"] == ["😀ここはオ[スロで](X)す"]
    for records, flags in (([either, browser], {}), ([either], {"offsets": "utf-16"})):
        assert inspect("tag", "a.jsonl", json_lines(records), **flags)["examples"][0] == "😀ここは[オスロ](X)です"


def test_spans_in_scripts_without_spaces_stay_as_marked(inspect):
    marked = [("きのうオスロでパン", 3, 6), ("ไปเชียงใหม่ด้วย", 2, 11), ("부산에서 만나요", 0, 2)]
    found = inspect("tag", "a.jsonl", json_lines({"text": text, "label": [[a, b, "X"]]} for text, a, b in marked))
    assert found["examples"] == ["きのう[オスロ](X)でパン", "ไป[เชียงใหม่](X)ด้วย", "[부산](X)에서 만나요"]


def test_doccanos_classes_are_one_for_a_text_unless_some_text_has_more(inspect):
    def export(*lists):
        return json_lines({"id": n, "text": "so", "label": own, "Comments": []} for n, own in enumerate(lists))

    found = inspect("classify", "a.jsonl", export(["a"], [], ["b"]))
    assert (found["multi_label"], found["records"], found["left_out"]) == (False, 2, 1)
    several = export([], *[["a"]] * 30, ["a", "b"])
    with pytest.raises(tfbert.UserError, match=r"line 1: .*--keep-unmarked"):
        inspect("classify", "a.jsonl", several)
    found = inspect("classify", "a.jsonl", several, keep_unmarked=True)
    assert (found["multi_label"], found["records"], found["left_out"]) == (True, 32, 0)
    joined = "id,text,label,Comments\n1,so,a,\n2,so,b,\n3,so,a#b,\n"
    assert inspect("classify", "a.csv", joined, multi_label=True)["labels"] == {"a": 2, "b": 2}
    with pytest.raises(tfbert.UserError, match="'a#b' is a list of several labels"):
        inspect("classify", "a.csv", joined)


def users_file(*marks):
    """A user's export from doccano: each text has a span with that label, or none."""
    labels = ([[3, 7, mark]] if mark else [] for mark in marks)
    return json_lines({"id": n, "text": f"to Oslo {n}", "label": own} for n, own in enumerate(labels))


def test_doccanos_users_share_the_work_and_vote_where_they_overlap(inspect):
    files = {
        "admin.jsonl": users_file("", "", "", ""),
        "ann.jsonl": users_file("A", "", "X", "X"),
        "bob.jsonl": "",
        "cy.jsonl": users_file("", "B", "X", "Y"),
        "di.jsonl": users_file("", "", "Y", ""),
    }
    found = inspect("tag", "a", files)
    assert (found["records"], found["labels"]) == (3, {"A": 1, "B": 1, "X": 1})
    assert found["left_out_as"] == {"not annotated": 9, "annotated again": 2, "disputed without a majority": 2}


def test_only_the_user_knows_whether_doccanos_unmarked_texts_were_opened(inspect):
    with pytest.raises(tfbert.UserError, match=r"line 2: .*--keep-unmarked.*--no-keep-unmarked"):
        inspect("tag", "a.jsonl", users_file("A", ""))
    counts = [inspect("tag", "a.jsonl", users_file("A", ""), keep_unmarked=keep)["records"] for keep in (True, False)]
    assert counts == [2, 1]


def test_doccanos_oldest_export_has_numbers_from_each_user(inspect):
    votes = [[(3, 1)], [(4, 1), (4, 2), (3, 5)], []]
    lists = ([{"label": label, "user": user} for label, user in own] for own in votes)
    rows = ({"id": n, "text": "so", "annotations": own, "annotation_approver": None} for n, own in enumerate(lists))
    found = inspect("classify", "a.jsonl", json_lines(rows))
    assert (found["multi_label"], found["labels"], found["left_out"]) == (False, {"3": 1, "4": 1}, 3)


def test_a_plain_list_of_one_label_is_a_class_if_the_user_says_so():
    rows = [{"text": "so", "label": [label]} for label in "ab"]
    assert tfbert.inspect("classify", train=rows)["multi_label"]
    assert not tfbert.inspect("classify", train=rows, multi_label=False)["multi_label"]


def test_two_exports_of_doccano_may_be_joined():
    entity = {"id": 1, "label": "ORG", "start_offset": 0, "end_offset": 2}
    rows = [{"text": "to Oslo", "label": [[3, 7, "LOC"]]}, {"text": "Ab closed", "entities": [entity]}]
    assert tfbert.inspect("tag", train=rows)["labels"] == {"LOC": 1, "ORG": 1}


def test_spacys_one_class_has_an_opposite_and_a_text_without_any_makes_several():
    def labels(*cats):
        found = tfbert.inspect("classify", train=[{"text": "so", "cats": own} for own in cats], label_column="cats")
        return found["multi_label"], found["labels"]

    assert labels({"a": 1}, {"a": 0}) == (False, {"a": 1, "not a": 1})
    assert labels({"a": 1, "b": 0}, {"a": 0, "b": 1}, {"a": 0, "b": 0}) == (True, {"a": 1, "b": 1})
    with pytest.raises(tfbert.UserError, match="a 0 or a 1"):
        labels({"a": 0.7, "b": 0.3})


def test_brats_fragments_are_spans_and_its_texts_come_with_it(inspect, tmp_path):
    marks = "T1\tX 0 3;8 12\tOne then\nR1\tNear Arg1:T1 Arg2:T1\n"
    found = inspect("tag", "a", {"a.txt": b"One\r\nto then\r\n", "a.ann": marks, "b.txt": "new", "tools.conf": ""})
    assert (found["examples"], found["left_out"]) == (["[One](X)\r\nto [then](X)\r\n"], 1)
    for name in ("a.ann", "a.txt"):
        with pytest.raises(tfbert.UserError, match="Give their folder"):
            tfbert.inspect("tag", train=tmp_path / "a" / name)


def test_conllu_has_fixed_columns(inspect):
    line = "{}\t{}\t_\t{}\tNN\t_\t0\troot\t_\t{}\n"
    words = [
        ("1-2", "zum", "_", "_"),
        (1, "zu", "ADP", "_"),
        (2, "#", "SYM", "SpaceAfter=No"),
        ("2.1", "ist", "AUX", "_"),
    ]
    text = "# text = zum\n" + "".join(line.format(*word) for word in words)
    assert inspect("tag", "a.conllu", text, word_column=2)["examples"] == ["[zu](ADP) [#](SYM)"]
    assert inspect("tag", "a.conllu", text, tag_column="xpos")["labels"] == {"NN": 2}
    named = text.replace("SpaceAfter=No", "SpaceAfter=No|name=B-PER")
    with pytest.raises(tfbert.UserError, match="--tag-column name"):
        inspect("tag", "a.conllu", named)
    assert inspect("tag", "a.conllu", named, tag_column="name")["examples"] == ["zu [#](PER)"]


def test_b_o_is_outside_unless_o_is(inspect):
    assert inspect("tag", "a.tsv", "to\tB-O\nthe\tI-O\nOslo\tB-LOC\n")["labels"] == {"LOC": 1}
    assert inspect("tag", "a.tsv", "to\tO\nAb\tB-O\n")["labels"] == {"O": 1}


def test_lists_of_words_may_be_spelt_out_in_csv(inspect):
    assert inspect("tag", "a.csv", "tokens,ner_tags\n['to' 'Oslo'],[0 1]\n", tag_names="O,B-X")["labels"] == {"X": 1}


def test_dprs_columns_may_be_named_and_a_question_needs_a_positive(inspect):
    titled = [{"title": "Eggs", "text": "Boil them"}]
    question = {"question": "How?", "positive_ctxs": titled, "negative_ctxs": passages("a", "b")}
    content = array(question | {"hard_negative_ctxs": passages("c")} | more for more in ({}, {"positive_ctxs": []}))
    found = inspect("embed", "a.json", content, positive_column="positive_ctxs", negative_column="hard_negative_ctxs")
    assert (found["examples"], found["left_out"]) == (["How? | Eggs Boil them | not: c"], 1)
    assert inspect("embed", "a.json", content, negative_column="negative_ctxs")["negatives"] == 2


PARQUET = parquet({"text": ["so"] * 3, "label": [0, 1, -1]}, label=class_label(["good", "bad"]))


def labels_for(path, head, **settings):
    task = Classify(ClassifySettings(**settings)).with_head(Classify.head_type(**head))
    return [task.head.labels[task.kind.labels.ids[item.label]] for item in task.read([path])]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(("BAD", "GOOD"), ["GOOD", "BAD"]), (("0", "1"), ["0", "1"]), (("LABEL_0", "LABEL_1"), ["LABEL_0", "LABEL_1"])],
)
def test_parquets_names_are_the_models_or_stay_numbers(tmp_path, names, expected):
    assert labels_for(save(tmp_path / "a.parquet", PARQUET), {"labels": names}) == expected


def test_numbers_are_the_ids_of_a_model_from_elsewhere_and_need_names_for_one_of_ours(tmp_path):
    path = save(tmp_path / "a.tsv", "sentence\tlabel\nso\t1\nso\t0\n")
    with recording() as messages:
        assert labels_for(path, {"labels": ("NO", "YES")}) == ["YES", "NO"]
    assert any("0 as 'NO', 1 as 'YES'" in text for _, text in messages)
    ours = {"labels": ("NO", "YES"), "label_counts": {"NO": 1, "YES": 1}}
    with pytest.raises(tfbert.UserError, match="--label-names"):
        labels_for(path, ours)
    assert labels_for(path, ours, label_names="YES,NO") == ["NO", "YES"]


@pytest.mark.parametrize("rules", [1, 2])
def test_a_run_that_began_before_formats_reads_as_it_did(tmp_path, rules):
    def read(reader, settings, name, content):
        reading = Reading(settings, rules=rules_of({"rules": rules}))
        return list(reader([save(tmp_path / name, content)], settings, reading))

    found = read(read_labelled, ClassifySettings(), "a.parquet", PARQUET)
    assert [item.label for item in found] == ["0", "1", "-1"]
    assert len(read(read_labelled, ClassifySettings(), "a.csv", "text,label,approved\n1,a,no\n2,b,no\n")) == 2
    assert read(read_tagged, TagSettings(), "a.tsv", "to\tB-O\nOslo\tB-LOC\n")[0].tags == ["B-O", "B-LOC"]
    with pytest.raises(ListedLabels):
        read(read_labelled, ClassifySettings(), "a.jsonl", '{"id": 1, "text": "so", "label": ["a"], "Comments": []}')


@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studios_newest_annotation_counts_wherever_it_stands(tmp_path, is_minimal):
    marks = [("a", 9, "new"), ("b", 5, "other"), ("a", 1, "old")]
    rows = [{"text": text, "id": text, "label": label, "annotator": 1, "annotation_id": n} for text, n, label in marks]

    def annotation(row):
        result = [{"from_name": "label", "value": {"choices": [row["label"]]}}]
        return {"created_at": f"2024-01-0{row['annotation_id']}T00:00:00Z", "result": result}

    tasks = [{"data": {"text": id}, "annotations": [annotation(row) for row in rows if row["id"] == id]} for id in "ab"]
    path = write_lines(tmp_path / "a.jsonl", rows if is_minimal else tasks)
    assert tfbert.inspect("classify", train=path)["labels"] == {"new": 1, "other": 1}


def test_mrqas_answer_takes_the_case_of_its_context(tmp_path):
    answer = {"text": "paris", "char_spans": [[7, 11]]}
    question = {"qid": "1", "question": "Where?", "answers": ["paris"], "detected_answers": [answer]}
    path = write_lines(tmp_path / "a.jsonl", [{"header": {}}, {"context": "Ada in Paris", "qas": [question]}])
    assert tfbert.inspect("qa", train=path)["examples"] == ["Where? -> Paris"]
