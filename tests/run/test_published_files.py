"""What published data sets and models need beyond their readers, through the commands."""

import json
import shutil

import numpy as np
import pytest

from tests.labelled import write_lines
from tests.support import VOCABULARY, WORDS, read_lines
from tfbert.config import PretrainSettings
from tfbert.tasks import Pretraining
from tfbert.text import Normalization, Vocabulary
from tfbert.text.vocabulary import SPECIAL_TOKENS


@pytest.fixture
def start(labelled):
    return labelled["classify"].held_out.with_name("start")


@pytest.fixture
def finetune(cli, start, tmp_path, eagerly):
    def run(task, path, *flags):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        briefly = ["--steps", 1, "--max-length", 48, "--output", tmp_path / "run"]
        outcome = cli("finetune", task, "--init-from", start, "--train", path, *briefly, *flags)
        assert outcome.code == 0, outcome.err
        return outcome

    return run


def question(context, answer, start=None, name="q"):
    return {"id": name, "question": "bi", "context": context, "answers": [{"text": answer, "answer_start": start}]}


@pytest.mark.parametrize(
    ("task", "records", "lines"),
    [
        (
            "classify",
            [{"n": 1, "text": "bax", "text_b": "be", "label": label} for label in "xy"],
            ["text 'text', second text 'text_b', label 'label'. Not used: 'n'.", "[CLS] ba ##x [SEP] be [SEP] -> x"],
        ),
        (
            "tag",
            [{"tokens": ["bax", "be"], "pos": [1, 2], "tags": ["B-X", "O"]}],
            ["words 'tokens', tags 'tags'. Not used: 'pos'.", "[CLS] ba/B-X ##x/I-X be [SEP]"],
        ),
        ("qa", [question("bo bax be", "bax", 3)], ["[CLS] bi [SEP] bo ba ##x be [SEP] -> ba ##x"]),
    ],
)
def test_the_opening_lines_show_what_was_read(finetune, tmp_path, task, records, lines):
    path = write_lines(tmp_path / "a.jsonl", records)
    for _ in ("read", "from the cache"):
        opening = finetune(task, path).err.partition("parameters")[0]
        assert [opening.count(line) for line in lines] == [1] * len(lines)


def test_the_same_texts_in_other_folders_are_other_data(finetune, tmp_path):
    for name in ("x/1.txt", "x/2.txt", "y/3.txt"):
        (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / name).write_text(WORDS[int(name[2])])
    assert "x (2), y (1)" in finetune("classify", tmp_path / "train").err
    (tmp_path / "train/x/2.txt").rename(tmp_path / "train/y/2.txt")
    outcome = finetune("classify", tmp_path / "train")
    assert ("y (2), x (1)" in outcome.err, "Preparing" in outcome.err) == (True, True)


@pytest.mark.parametrize(
    ("context", "answer", "place"),
    [("bo ba  be", "ba be", 3), ("ba be . bo ba\xa0be", "ba be", 11), ("bo ba, be", "ba , be", None)],
)
def test_an_answer_that_is_spaced_otherwise_is_mended(finetune, tmp_path, context, answer, place):
    err = finetune("qa", write_lines(tmp_path / "a.jsonl", [question(context, answer, place)])).err
    assert ("1 answers mended" in err, f"-> {answer}\n" in err, "another place" in err) == (True, True, False)


def test_the_longest_answer_follows_the_training_answers(finetune, cli, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [question(" ".join(WORDS[:40]), " ".join(WORDS[2:37]))])
    assert "cannot be given" not in finetune("qa", path).err
    assert json.loads((tmp_path / "run/model/config.json").read_text())["tfbert_settings"]["max_answer_length"] == 35
    for model in ("run", "run/model"):
        [answer] = cli("predict", tmp_path / model, "--input", path, "--n-best", 1000).json_lines()
        assert max(len(found["answer"].split()) for found in answer["n_best"]) == 35
    assert "1 answers of more than --max-answer-length 34" in finetune("qa", path, "--max-answer-length", 34).err


def test_questions_that_share_an_id_are_each_scored(finetune, cli, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [question("ba", "ba", 0, 7), question("be", "be", 0, 7)])
    [scores] = finetune("qa", path, "--eval", path).json_lines()
    [again] = cli("score", "qa", "--data", path, "--predictions", tmp_path / "run/predictions.json").json_lines()
    assert (scores["total"], scores["exact"], again["total"], again["exact"]) == (2, 100, 2, 100)


@pytest.mark.parametrize(
    ("context", "answer", "predicted", "exact", "f1"),
    [
        ("火车在早上八点到达北站。", "早上八点", "在早上八点", 0, 100 * 8 / 9),
        ("火车在早上八点到达北站。", "北站", "「北站」。", 100, 100),
        ("火车在2020年到达北站。", "2020年", "2020", 0, 100 * 2 / 3),
        ("The station is called 北站 by those who use it.", "北站", "站", 0, 0),
    ],
)
def test_chinese_is_scored_by_characters(cli, tmp_path, context, answer, predicted, exact, f1):
    data = write_lines(tmp_path / "a.jsonl", [question(context, answer)])
    predictions = write_lines(tmp_path / "b.json", [{"q": predicted}])
    [scores] = cli("score", "qa", "--data", data, "--predictions", predictions).json_lines()
    assert (scores["exact"], scores["f1"]) == pytest.approx((exact, f1))


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("added_tokens.json", {"zorb": 75}, "an id out of turn"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("tokenizer_config.json", {"do_basic_tokenize": False}, "do_basic_tokenize"),
    ],
)
def test_a_tokenizer_that_would_give_other_ids_is_refused_by_name(cli, start, labelled, tmp_path, name, content, named):
    write_lines(shutil.copytree(start, tmp_path / "model") / name, [content])
    cli("tokenize", tmp_path / "model", "--input", labelled["classify"].held_out).assert_refused(named)


WORDS_OF_CHINESE = ["北京", "大学生", "在", "上海", "工作", "的", "图书馆"]
CHINESE = Vocabulary([*SPECIAL_TOKENS, "。", *sorted({*"".join(WORDS_OF_CHINESE)})], Normalization())


@pytest.mark.parametrize("nsp", [False, True])
def test_the_characters_of_a_spaced_word_are_masked_together(tmp_path, nsp):
    draw = np.random.default_rng(0)
    sentences = (" ".join(draw.choice(WORDS_OF_CHINESE, 5)) + "。\n" + "\n" * (n % 2) for n in range(60))
    (path := tmp_path / "a.txt").write_text("".join(sentences))
    masked = {}
    for whole in (False, True):
        examples = Pretraining(PretrainSettings(nsp=nsp, whole_word_mask=whole)).examples(path, CHINESE, 48)
        batch = examples.load(np.arange(30), 48, 0)
        texts = ("".join(CHINESE.tokens[token] for token in row if token) for row in batch["masked_lm_ids"])
        masked[whole] = " ".join(texts)
        for word in [*WORDS_OF_CHINESE, "。"]:
            masked[whole] = masked[whole].replace(word, "")
        assert batch["masked_lm_weights"].sum() > 60
    assert (bool(masked[False].strip()), masked[True].strip()) == (True, "")


@pytest.mark.parametrize(
    ("vocabulary", "text", "cause"),
    [(CHINESE, "大学生在北京工作。", "spaces between"), (VOCABULARY, "ba be", "several pieces")],
)
def test_whole_word_masking_says_where_it_can_do_nothing(cli, tmp_path, vocabulary, text, cause):
    vocabulary.save_tokens(tmp_path / "vocab.txt")
    (path := tmp_path / "a.txt").write_text(text)
    outcome = cli("prepare", "--train", path, "--vocab", tmp_path / "vocab.txt", "--no-nsp", "--whole-word-mask")
    assert ("--whole-word-mask can do nothing" in outcome.err, cause in outcome.err) == (True, True)


def test_the_advice_for_a_lower_case_corpus_works(cli, toy, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": f"ba {word}. be {word}. bi bo."} for word in WORDS])
    command = ["prepare", "--train", path, "--vocab", toy.vocab]
    cli(*command).assert_refused("all lower-case", "a line break after each sentence", "--no-nsp")
    assert cli(*command, "--no-nsp").code == 0
    write_lines(path, [{"text": row["text"].replace(". ", ".\n")} for row in read_lines(path)])
    assert cli(*command).code == 0
