"""Every other path of every command, as a URL."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

import tfbert
from tests.labelled import write_beir
from tests.support import assert_alike, read_lines
from tfbert.errors import StorageError
from tfbert.serving import saved_model


def test_a_classifier_answers_from_a_bucket_into_a_bucket(s3, cli, labelled, trained, tmp_path):
    run, held_out = trained("classify"), labelled["classify"].held_out
    model, data = s3.put("run", run), s3.put("held-out.jsonl", held_out)
    [expected] = cli("evaluate", run, "--eval", held_out).json_lines()
    [found] = cli("evaluate", model, "--eval", data, "--mistakes", s3 / "mistakes.csv").json_lines()
    assert (found["loss"], s3.names().count("mistakes.csv")) == (expected["loss"], 1)
    assert not [key for key in s3.proxy.keys("GET") if "step-" in key]

    assert cli("predict", f"{model}/model/", "--input", data, "--output", s3 / "answers.jsonl").code == 0
    answers = [*map(json.loads, s3.read("answers.jsonl").splitlines())]
    assert answers == cli("predict", run, "--input", held_out).json_lines()
    cli("predict", model, "--input", data, "--output", data).assert_refused("would replace")
    cli("predict", model, "--input", data, "--output", data.replace("s3:", "s3a:")).assert_refused("would replace")
    cli("evaluate", model, "--eval", data, "--mistakes", s3 / "run/run.json").assert_refused("a part of the run")
    cli("pretrain", "--init-from", f"{model}/model", "--train", data, "--output", f"{model}/model/").assert_refused(
        "would replace the model"
    )
    cli("predict", model, "--input", data, "--output", s3 / "run").assert_refused("is a folder")
    cli("predict", model, "--input", s3.put("bad.jsonl", b'{"text": "a"}\n{]')).assert_refused(
        f"{s3 / 'bad.jsonl'}, line 2"
    )
    cli("predict", s3 / "nothing", "--input", data).assert_refused("no model folder")

    assert cli("report", model, "--output", s3 / "report.html").out.strip() == s3 / "report.html"
    assert b"accuracy" in s3.read("report.html")
    assert tfbert.load(model).scores == json.loads((run / "eval.json").read_text())

    s3.delete("run/model"), s3.delete("run/eval.json")
    newest = f"run/checkpoints/step-{s3.checkpoints()[-1]:08d}"
    assert f"using {s3 / newest}" in cli("predict", model, "--input", data).err
    s3.put(f"{newest}/model.safetensors", b"damaged")
    outcome = cli("predict", model, "--input", data)
    assert (outcome.code, f"{s3 / newest} is damaged" in outcome.err) == (0, True)


def test_a_model_a_teacher_and_a_config_come_from_a_bucket(s3, labelled, trained, eagerly):
    held_out = labelled["classify"].held_out
    flags = {
        "init_from": s3.put("start", held_out.with_name("start")),
        "teacher": s3.put("teacher", trained("classify") / "model"),
        "add_tokens": s3.put("words.txt", b"zorbital\n"),
        "config": s3.put("run.yaml", b"steps: 1\nmax-length: 32\nnum-buckets: 1\n"),
    }
    model = tfbert.finetune("classify", train=read_lines(held_out), output=s3 / "run", **flags)
    assert (model.name, len(model.predict(["ba"]))) == (s3 / "run", 1)
    assert b"zorbital" in s3.read("run/model/tokenizer.json")
    s3.delete("start"), s3.wipe_disk()
    assert tfbert.finetune("classify", train=read_lines(held_out), output=s3 / "run", **flags).name == model.name


def test_vocabularies_and_search(s3, cli, shallow, labelled, tmp_path, eagerly):
    assert cli("vocab", "--train", s3.put("a.txt", shallow.train), "--size", 99, "--output", s3 / "vocab.txt").code == 0
    [line] = cli("tokenize", s3 / "vocab.txt", "--input", s3.put("a.jsonl", b'{"text": "ba"}')).json_lines()
    assert line["tokens"] == ["ba"]
    pairs = labelled["embed"].held_out
    start, beir = pairs.with_name("start"), write_beir(tmp_path / "beir", read_lines(pairs))
    expected, url = cli("evaluate", start, "--eval", beir).json_lines(), s3.put("beir", beir)
    for name in (f"{url}/qrels/test.tsv", url):
        assert_alike(cli("evaluate", start, "--eval", name).json_lines(), expected)
    flags = ["--train", s3.put("pairs.jsonl", pairs), "--corpus", url, "--margin", -1]
    assert cli("mine", start, *flags, "--output", s3 / "mined.jsonl").code == 0
    assert s3.read("mined.jsonl").count(b'"negative"') == len(read_lines(pairs))


@pytest.mark.usefixtures("replaying_here")
def test_an_export_gets_its_graph_last(s3, cli, labelled, tmp_path):
    start = labelled["classify"].held_out.with_name("start")
    s3.put("serving/4/saved_model.pb", b"")
    outcome = cli("export", start, "--embed", "--no-tokenizer", "--output", s3 / "serving")
    assert (outcome.code, outcome.out.strip()) == (0, s3 / "serving/5"), outcome.err
    puts = s3.proxy.keys("PUT")
    own = [key for key in puts if "/serving/5/" in key]
    assert (puts[-len(own) :], own[-1].endswith("/5/saved_model.pb")) == (own, True)
    assert not [name for name in s3.names() if "partial" in name]
    assert "embed" in tf.saved_model.load(str(s3.download("serving/5", tmp_path / "5"))).signatures


def test_exports_at_once_get_a_number_each_and_a_failed_one_none(s3, impatient, tmp_path):
    def export(number):
        (folder := tmp_path / str(number)).mkdir()
        for name in ("saved_model.pb", "variables"):
            (folder / name).write_text(str(number))
        return saved_model.upload(folder, s3 / "serving")

    with ThreadPoolExecutor(4) as pool:
        published = [url.removeprefix(s3 / "") for url in pool.map(export, range(4))]
    assert [s3.read(f"{version}/variables") for version in published] == [b"0", b"1", b"2", b"3"]
    s3.proxy.fault = lambda method, key: 500 if method == "PUT" and key.endswith("/5/saved_model.pb") else None
    with pytest.raises(StorageError):
        export(5)
    assert {name.partition("/")[0] for name in s3.names("serving")} == {".claims", "1", "2", "3", "4"}
