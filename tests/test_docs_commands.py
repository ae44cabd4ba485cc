"""Runs the docs' examples in this process, on toy files and on toy models that have the published ones' names.

Bash expands a page's commands and notes them. Each then runs here, and one that trains is cut to a single step.
"""

import contextlib
import dataclasses
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfbert
from tests import labelled
from tests.server.clients import curl
from tests.support import BERT_TINY, CONFIG, VOCABULARY, WORDS, published, run_command, toy_text, without_graphs
from tests.test_docs import PAGES, README, name_of
from tfbert.cli.options import parse
from tfbert.cli.serving import serve
from tfbert.modeling import ModelFolder, save_model
from tfbert.modeling.sentence_modules import SentenceModules, write_modules
from tfbert.modeling.weights import named_weights
from tfbert.tasks import Rerank
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.tasks.rerank.model import RerankHead

# These install, need a cluster or a server, or take long. Other tests run those that can run on one machine.
NOT_HERE = "kubectl docker openssl sed pip python tensorflow_model_server scripts/setup scripts/demo scripts/test"
NOT_HERE += " scripts/finetune-squad sbatch srun ."
NOTE = "import json, sys; print(json.dumps([sys.stdin.read(), *sys.argv[1:]]))"
SHELL = f"""
set -e
note() {{ {sys.executable} -c '{NOTE}' "$@" >> .noted; }}
tfbert() {{ note tfbert "$@"; }}
curl() {{ wait; note curl "$@"; }}
horovodrun() {{ while [ "$1" != tfbert ]; do shift; done; "$@"; }}
{" ".join(f"{name}() {{ :; }};" for name in NOT_HERE.split())}
"""
MODELS = [
    BERT_TINY,
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "uncased_L-12_H-768_A-12",
]
ONE_STEP = ["--steps", "1", "--num-buckets", "1", "--no-xla"]
ANY_DATA = ["--init-from", "runs/mine", "--train", "texts", "--output", "runs/any"]  # For `...`.


def blocks(page, *languages):
    """The language and the text of each of the page's code blocks that is in one of these languages."""
    return re.findall(rf"```({'|'.join(languages)})\n(.*?)```", page.read_text(), re.S)


def script_of(page):
    """The page's commands in order, and between those of a guide its Python steps."""
    script = ""
    for language, text in blocks(page, "bash", "console", "py"):
        if language == "bash":
            script += text
        elif language == "console":
            script += "".join(re.findall(r"^\$ ((?:.*\\\n)*.*\n)", text, re.M))
        elif page.name in ("guide.md", "few-labels.md"):
            script += f"note python <<'END'\n{text}END\n"
    return script


def write(text, *names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def write_models():
    shape = {"vocab_size": 3000, "max_position_embeddings": 512, "num_hidden_layers": 1, "hidden_size": 64}
    config = dataclasses.replace(CONFIG, **shape)
    model = PretrainingModel(config)
    for name in MODELS:
        save_model(name, model, config, VOCABULARY)
    write_modules(Path(MODELS[2]), SentenceModules(), config.hidden_size)
    reranker = Rerank().with_head(RerankHead(architectures=["BertForSequenceClassification"])).model(config)
    reranker.head.weight.assign(reranker.head.weight * 1000)  # So that its scores differ, and are small.
    reranker.head.bias.assign([-50])
    save_model("cross-encoder/ms-marco-MiniLM-L6-v2", reranker, config, VOCABULARY)


def write_corpora():
    write(toy_text(30), "texts/a.txt", "corpus.txt")
    write(toy_text(20, 1), "held-out.txt")
    write(toy_text(60, 3), "corpus/web/a.txt")
    write(toy_text(40, 4), "corpus/books/a.txt")
    for number in (0, 10, 11):
        articles = "".join(json.dumps({"text": text}) + "\n" for text in toy_text(30, number).split("\n\n"))
        write(articles, f"wikipedia/wiki_{number:02d}.jsonl")
    for number, word in enumerate(WORDS[:20]):
        write(f"# {word}\n\n{toy_text(1, number)}", f"manuals/{word}.md")
    write("query,id\n" + "".join(f"{word},manuals/{word}.md\n" for word in WORDS[:3]), "judgements.csv")
    write_records(Path("records"))


def write_labelled_texts():
    rows = "".join(f"{word} ba,x\n{word} be,y\n" for word in WORDS[:5])
    write("text,label\n" + rows, "train.csv", "dev.csv", "test.csv")
    rows = "".join(f"{first} {second} ba,x\n{first} {second} be,y\n" for first in WORDS[:9] for second in WORDS)
    write("text,category\n" + rows, "banking77.csv")  # The guide takes 1,000 rows out of it.
    write("sentence\tlabel\nba\t0\nbe\t1\n", "SST-2/train.tsv", "SST-2/dev.tsv")
    write("sentence1\tsentence2\tscore\nba\tbe\t0.5\nbi\tbi\t4.5\n", "STS-B/train.tsv", "STS-B/dev.tsv")
    write("ba\t0,1\ta\nbe\t1\tb\nbi\t0\tc\n", "goemotions/train.tsv", "goemotions/dev.tsv")
    write("ba be\nbi bo\n", "more.txt")
    for name in ("counts.jsonl", "counts-dev.jsonl"):
        labelled.write_lines(Path(name), [{"text": "ba " * count, "count": count} for count in range(9)])


def write_spans_and_pairs():
    draw = random.Random(0)
    brands = [{"text": f"{word} ba", "spans": [{"start": 0, "end": len(word), "label": "X"}]} for word in WORDS[:10]]
    labelled.write_lines(Path("fashion_brands_training.jsonl"), brands)
    questions = json.dumps({"data": [labelled.qa(draw) for _ in range(9)]})
    write(questions, "train-v1.1-subset.json", "xquad.en.json", "train-v2.0.json", "dev-v2.0.json")
    pairs = [labelled.embed(draw) for _ in range(20)]
    judgements = labelled.write_beir(Path("scifact"), pairs) / "qrels"
    shutil.copy(judgements / "test.tsv", judgements / "train.tsv")


def write_records(folder):
    folder.mkdir()
    with tf.io.TFRecordWriter(str(folder / "a.tfrecord")) as writer:
        for label in (0, 1):
            example = tf.train.Example()
            ids = [VOCABULARY.cls_id, VOCABULARY.mask_id, VOCABULARY.sep_id, 9, VOCABULARY.sep_id]
            numbers = {"input_ids": ids, "input_mask": np.ones(5, int), "segment_ids": [0, 0, 0, 1, 1]}
            numbers |= {"masked_lm_positions": [1], "masked_lm_ids": [8], "next_sentence_labels": [label]}
            for name, values in numbers.items():
                example.features.feature[name].int64_list.value.extend(values)
            example.features.feature["masked_lm_weights"].float_list.value.append(1)
            writer.write(example.SerializeToString())


@pytest.fixture(scope="module")
def toy_folder(tmp_path_factory):
    """Every file, model and run that an example expects to find."""
    folder = tmp_path_factory.mktemp("docs")
    with pytest.MonkeyPatch.context() as patch, without_graphs():
        patch.chdir(folder)
        write_models()
        write_corpora()
        write_labelled_texts()
        write_spans_and_pairs()
        run_command("pretrain", "--init-from", BERT_TINY, "--train", "texts", "--output", "runs/mine", *ONE_STEP)
        flags = ["--init-from", "runs/mine", "--train", "train.csv", "--output", "runs/topics", *ONE_STEP]
        run_command("finetune", "classify", *flags)
    return folder


@pytest.fixture
def in_toy_folder(toy_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(toy_folder, tmp_path / "copy"))


def cut_to_one_step(words):
    words = [word for given in words for word in (ANY_DATA if given == "..." else [given])]
    for flag in ("--epochs", "--workers", "--comm-backend"):
        if flag in words:
            place = words.index(flag)
            del words[place : place + 2]
    return [*words, *ONE_STEP[2:]] if "two-phases.yaml" in words else [*words, *ONE_STEP]


def write_configs(page):
    """The page's configs that begin with their name, with one step to a phase."""
    for _, text in blocks(page, "yaml"):
        if name := re.match(r"# (\S+\.yaml)\n", text):
            write(re.sub(r"steps: \d+", "steps: 1", text), name[1])


def run_tfbert(cli, words, piped):
    if piped:
        Path("piped.jsonl").write_text(piped)
        return cli(*words, "--input", "piped.jsonl")
    if words[0] == "install-horovod" or words == ["doctor"]:  # Both are slow, and their own tests run them.
        return cli(*words, "--help")
    if words[0] not in ("pretrain", "finetune"):
        return cli(*words)
    words = cut_to_one_step(words)
    shutil.rmtree(words[words.index("--output") + 1], ignore_errors=True)
    with without_graphs():
        return cli(*words)


def commands_of(page):
    bash = [shutil.which("bash"), "-c", SHELL + script_of(page)]
    subprocess.run(bash, stdin=subprocess.DEVNULL, env={"PATH": str(Path.cwd())}, check=True)
    return [json.loads(line) for line in Path(".noted").read_text().splitlines()]


def run_commands(cli, commands):
    """A server stays up until the next one starts, and real curl asks it."""
    assert commands
    url = None
    with contextlib.ExitStack() as server:
        for piped, program, *words in commands:
            if program == "python":
                exec(piped, {})
            elif program == "curl":
                assert curl(url, words)
            elif words[0] == "serve":
                server.close()
                url = server.enter_context(tfbert.serve(**parse(words, [serve])[2], port=0))
            else:
                outcome = run_tfbert(cli, words, piped)
                assert outcome.code == 0, (words, outcome.err)
                if piped:
                    [answer] = outcome.json_lines()
                    assert "error" not in answer


@pytest.mark.slow
@pytest.mark.usefixtures("in_toy_folder", "replaying_here")
@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if re.search(r"\btfbert \w", script_of(page))], ids=name_of
)
def test_the_pages_commands_run(cli, page):
    write_configs(page)
    commands = commands_of(page)
    if page.name == "kubernetes.md":  # Its last two need a bucket, which tests/storage/test_serving.py has.
        commands = commands[:-2]
    run_commands(cli, commands)


PYTHON_EXAMPLES = [
    pytest.param(page, code, id=page.name)
    for page in PAGES
    if page.name != "families.md"  # The tests of the families run its example.
    for _, code in blocks(page, "python")
    if "LOSS = " not in code  # A module, which tests/tasks/test_own_task.py trains with.
]


@pytest.mark.slow
@pytest.mark.usefixtures("in_toy_folder", "replaying_here")
@pytest.mark.parametrize(("page", "code"), PYTHON_EXAMPLES)
def test_python_examples_train(cli, page, code):
    shutil.rmtree("runs")
    if page == README:  # The first thing that a user tries runs on the real model.
        shutil.rmtree(BERT_TINY)
        published(BERT_TINY)
    names = {}
    exec(code, names)
    if "Count" in names:
        del names["TASKS"]["count"]
        assert names["model"].scores["step"] > 0 < names["model"].scores["absolute_loss"]
    elif isinstance(names["model"], tfbert.Model):
        assert Path("serving/topics/1/saved_model.pb").is_file()
    else:
        assert names.get("trainer", names["model"]).optimizer.iterations.numpy() > 0
    if page == README:
        run_commands(cli, commands_of(page))
    if "folder" in names:
        save_model("saved", names["model"], names["folder"].config, names["vocabulary"])
        assert ModelFolder.find("saved").weight_names == named_weights(names["model"]).keys()
