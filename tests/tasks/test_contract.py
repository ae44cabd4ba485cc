"""What every fine-tuning task must do."""

import functools
import json
import shutil

import numpy as np
import pytest

from tests.jobs import EAGERLY, run_job
from tests.labelled import LEARN
from tests.support import (
    assert_alike,
    assert_same_weights,
    horovodrun,
    read_lines,
    read_metrics,
    read_weights,
    run_command,
    without_graphs,
)

TASKS = ["classify", "regress", "tag", "qa"]
GOOD = {"classify": "accuracy", "regress": "pearson", "tag": "f1", "qa": "f1"}


def assert_same_steps(run, reference, steps):
    for ours, theirs in zip(read_metrics(run)[:steps], read_metrics(reference)[:steps], strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_learns_and_the_saved_model_scores_the_same(cli, labelled, trained, task):
    expected = json.loads((trained(task) / "eval.json").read_text())
    assert expected[GOOD[task]] > 85
    [scores] = cli(
        "evaluate", trained(task) / "model", "--eval", labelled[task].held_out, "--batch-size", 5
    ).json_lines()
    assert_alike(scores, {name: expected[name] for name in scores})


@pytest.mark.parametrize("task", TASKS)
def test_predicts_in_order_whatever_the_batch(cli, labelled, trained, task):
    command = ["predict", trained(task), "--input", labelled[task].held_out]
    found, records = cli(*command).json_lines(), read_lines(labelled[task].held_out)
    assert_alike(cli(*command, "--batch-size", 1).json_lines(), found)
    right = {
        "classify": lambda ours, given: (
            ours["label"] == given["label"] and ours["score"] == max(ours["probabilities"].values())
        ),
        "regress": lambda ours, given: abs(ours["value"] - given["label"]) < 0.4,
        "tag": lambda ours, given: [given["text"][e["start"] : e["end"]] for e in ours["entities"]] == ["bax be"],
        "qa": lambda ours, given: (
            ours["answer"] == given["context"][ours["start"] : ours["end"]] == "".join(given["answers"]["text"])
        ),
    }[task]
    assert np.mean([right(*pair) for pair in zip(found, records, strict=True)]) > 0.8


def layout_flags(clip):
    flags = "--total-batch-size 12 --steps 5 --learning-rate 1e-3 --log-every 1 --num-buckets 2"
    return [*flags.split(), "--max-grad-norm", str(clip)]


@pytest.fixture(scope="module")
def one_batch(labelled, tmp_path_factory):
    @functools.cache
    def train(task, clip):
        run = tmp_path_factory.mktemp(task)
        with without_graphs():
            run_command(*labelled[task].command, *layout_flags(clip), "--output", run)
        assert min(line["grad_norm"] for line in read_metrics(run)) > clip
        return run

    return train


# Each task is clipped in one of the two tests, and not in the other.
@pytest.mark.slow
@pytest.mark.parametrize(("task", "clip"), list(zip(TASKS, [0.01, 0, 0.01, 0], strict=True)))
def test_accumulation_changes_nothing(labelled, one_batch, tmp_path, task, clip):
    flags = ["--accumulate", 12, "--xla" if task == "qa" else "--no-xla"]
    run_command(*labelled[task].command, *layout_flags(clip), *flags, "--output", tmp_path)
    assert_same_steps(tmp_path, one_batch(task, clip), 5)


@pytest.mark.cluster
def test_two_ranks_train_evaluate_and_predict_as_one(cli, labelled, one_batch, tmp_path):
    cases, commands = list(zip([*TASKS, "several"], [0, 0.01, 0, 0.01, 0], strict=True)), []
    for task, clip in cases:
        run = str(tmp_path / f"{task}-{clip}")
        commands.append([*labelled[task].command, *layout_flags(clip), "--output", run])
        commands.append(
            ["predict", run, "--input", str(labelled[task].held_out), "--output", f"{run}.jsonl", "--batch-size", "2"]
        )
    student, search = tmp_path / "student", tmp_path / "search"
    taught = [*labelled["classify"].command, *layout_flags(0), "--teacher", str(one_batch("classify", 0))]
    searching = [*labelled["embed"].command, *layout_flags(0)]
    mining = ["mine", str(search), "--train", str(labelled["embed"].held_out), "--batch-size", "5", "--output"]
    commands += [[*taught, "--output", str(student)], [*searching, "--output", str(search)]]
    commands.append([*mining, str(tmp_path / "mined.jsonl")])
    reranking, reranker = [*labelled["rerank"].command, *layout_flags(0), "--loss", "listwise"], tmp_path / "reranker"
    indexing = ["index", str(search), "--corpus", str(labelled["tag"].held_out), "--output"]
    commands += [[*reranking, "--output", str(reranker)], [*indexing, str(tmp_path / "index")]]
    (tmp_path / "commands.json").write_text(json.dumps(commands))
    outcome = run_job([*horovodrun(), "-m", "tests.commands", tmp_path / "commands.json"], environment=EAGERLY)
    assert outcome.code == 0, outcome.err
    for task, clip in cases:
        run, reference = tmp_path / f"{task}-{clip}", one_batch(task, clip)
        assert_same_steps(run, reference, 5)
        assert_alike(*(json.loads((folder / "eval.json").read_text()) for folder in (run, reference)))
        alone = cli("predict", run, "--input", labelled[task].held_out).json_lines()
        assert_alike(read_lines(tmp_path / f"{task}-{clip}.jsonl"), alone)
    with without_graphs():
        for command, run in ((taught, student), (searching, search), (reranking, reranker)):
            run_command(
                *command, "--cache-dir", tmp_path / "cache", "--output", reference := tmp_path / f"{run.name}-1"
            )
            assert_same_steps(run, reference, 5)
            assert_alike(*(json.loads((folder / "eval.json").read_text()) for folder in (run, reference)))
        run_command(*mining, tmp_path / "mined-alone.jsonl")
        run_command(*indexing, tmp_path / "index-1")
        assert_alike(*(cli("search", tmp_path / name, "ba de").json_lines() for name in ("index", "index-1")))
    assert read_lines(tmp_path / "mined.jsonl") == read_lines(tmp_path / "mined-alone.jsonl")


@pytest.mark.cluster
def test_three_ranks_evaluate_as_one(labelled, trained):
    command = ["evaluate", trained("qa"), "--eval", labelled["qa"].held_out, "--batch-size", 4, "--workers", 3]
    [scores] = run_job(["-m", "tests.unruly", "none", *command], environment=EAGERLY).json_lines()
    alone = json.loads((trained("qa") / "eval.json").read_text())
    assert_alike(scores, {name: alone[name] for name in scores})


def test_results_never_replace_data_and_survive_a_broken_character(cli, labelled, trained, tmp_path):
    data = labelled["qa"].held_out
    cli("evaluate", trained("qa"), "--eval", data, "--predictions", data).assert_refused("--predictions")
    cli("predict", trained("qa"), "--input", data, "--output", data).assert_refused("would replace the input")
    (tmp_path / "in.jsonl").write_text(json.dumps({"id": "\ud83d", "question": "bi", "context": ""}))
    [found] = cli("predict", trained("qa"), "--input", tmp_path / "in.jsonl").json_lines()
    assert (found["id"], found["answer"]) == ("\ud83d", "")


@pytest.mark.peer
@pytest.mark.parametrize("task", TASKS)
def test_the_saved_model_gives_the_same_logits_in_transformers(trained, task):
    import torch
    import transformers

    from tfbert.commands.models import open_trained

    folder, ours, _ = open_trained(str(trained(task)), {})
    theirs, report = getattr(transformers, ours.layout(folder.family).architecture).from_pretrained(
        folder.path, output_loading_info=True
    )
    assert not any(report.values())
    inputs = transformers.AutoTokenizer.from_pretrained(folder.path)("bi bo", "da bax be", return_tensors="pt")
    folder.load_whole(model := ours.model(folder.config))
    with torch.no_grad():
        outputs = theirs(**inputs)
    expected = torch.stack([outputs.start_logits, outputs.end_logits], -1) if task == "qa" else outputs.logits
    np.testing.assert_allclose(model({name: value.numpy() for name, value in inputs.items()}), expected, atol=1e-4)


@pytest.mark.slow
def test_keeps_the_best_model_stops_early_and_resumes_to_the_same_end(cli, labelled, tmp_path):
    """The held-out labels are the wrong way round, so learning makes their loss worse."""
    flipped = tmp_path / "flipped.jsonl"
    flipped.write_text(
        labelled["classify"]
        .held_out.read_text()
        .replace('"good"', '"x"')
        .replace('"bad"', '"good"')
        .replace('"x"', '"bad"')
    )
    command = [flipped if word == str(labelled["classify"].held_out) else word for word in labelled["classify"].command]
    command += [*LEARN, *["--eval-every", "10", "--best-metric", "loss", "--patience", "3", "--keep-checkpoints", "1"]]
    command += ["--no-calibrate"]  # So that the model is its checkpoint, bit for bit.
    run, again = tmp_path / "run", tmp_path / "again"
    [scores] = cli(*command, "--output", run).json_lines()
    losses = {line["step"]: line["eval_loss"] for line in read_metrics(run) if "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert (scores["step"], scores["loss"], read_metrics(run)[-1]["step"]) == (best, losses[best], best + 30)
    assert (run / "model/model.safetensors").read_bytes() == (
        run / f"checkpoints/step-{best:08d}/model.safetensors"
    ).read_bytes()

    for lost in ([], [f"step-{best + 30:08d}"]):  # Killed after the step at which it stopped, and before it.
        shutil.copytree(run, again, ignore=shutil.ignore_patterns("model", "eval.json", *lost))
        assert cli(*command, "--output", again).json_lines() == [scores]
        assert_same_weights(read_weights(again), read_weights(run), 0)
        assert read_metrics(again)[-1]["step"] == best + 30
        shutil.rmtree(again)
    cli(*command, "--eval-every", 7, "--output", run).assert_refused("--eval-every")


def test_qa_tunes_its_threshold_saves_it_and_writes_official_predictions(cli, labelled, trained):
    run = trained("qa")
    scores, config = (json.loads((run / name).read_text()) for name in ("eval.json", "model/config.json"))
    assert config["tfbert_no_answer_threshold"] == scores["no_answer_threshold"] != 0
    assert scores["f1"] >= scores["untuned_f1"]
    assert scores["span_labels"] < scores["answerable_labels"] == scores["sequences"]
    [official] = cli(
        "score", "qa", "--data", labelled["qa"].held_out, "--predictions", run / "predictions.json"
    ).json_lines()
    assert official == {name: scores[name] for name in official}
    always = cli(
        "predict", run, "--input", labelled["qa"].held_out, "--no-answer-threshold", 1e3, "--n-best", 3
    ).json_lines()
    assert all(found["answer"] == found["n_best"][0]["answer"] != "" for found in always)


def test_a_head_is_kept_only_for_the_same_labels(cli, labelled, trained, tmp_path):
    flags = ["--init-from", trained("classify"), "--steps", 1, "--num-buckets", 1, "--verbose"]
    for task, new in (("classify", False), ("tag", True)):
        with without_graphs():
            outcome = cli(*labelled[task].command, *flags, "--output", tmp_path / task)
        assert (outcome.code, "New weights" in outcome.err) == (0, new)


@pytest.mark.parametrize(
    ("task", "record", "words"),
    [
        ("classify", {"text": "a", "label": "Good"}, ["'Good' differs only in case or spaces from the model's 'good'"]),
        ("classify", {"text": "a"}, ["no field 'label'; it has 'text'"]),
        ("regress", {"text": "a", "text_pair": "b", "label": "high"}, ["expected a number such as 3.5, not 'high'"]),
        ("tag", {"tokens": ["a"], "tags": ["O", "O"]}, ["1 words, but 2 tags"]),
        (
            "qa",
            {"question": "a", "context": "b", "answers": [{"text": "c", "answer_start": 0}]},
            ["not in its context"],
        ),
    ],
)
def test_a_bad_record_is_named_with_its_file_and_line(cli, labelled, tmp_path, task, record, words):
    (tmp_path / "bad.jsonl").write_text(labelled[task].held_out.read_text() + json.dumps(record))
    command = [
        tmp_path / "bad.jsonl" if word == str(labelled[task].held_out) else word for word in labelled[task].command
    ]
    cli(*command, "--output", tmp_path / "run").assert_refused("bad.jsonl, line 42", *words)
