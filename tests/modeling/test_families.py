"""The family of docs/families.md, under a template that is not BERT's, through every task."""

import json
import re
import sys
import types

import numpy as np
import pytest

import tfbert
from tests.serving import client
from tests.support import ROOT, VOCABULARY, assert_alike, read_lines, read_metrics, without_graphs
from tfbert.commands.models import open_served
from tfbert.config import ExportSettings
from tfbert.modeling import ModelFolder
from tfbert.modeling.families import FAMILIES
from tfbert.serving.signatures import make_signatures
from tfbert.text import Template
from tfbert.text.tokenizer_json import TokenizerJson

SHORT = {"max_length": 32, "total_batch_size": 12, "log_every": 1, "num_buckets": 1, "learning_rate": 1e-2}
START, END, COMMA = VOCABULARY.cls_id, VOCABULARY.sep_id, VOCABULARY.ids[","]
TEMPLATE = Template((START, COMMA), (END, END), (COMMA, END), VOCABULARY.pad_id, second_type=0)


@pytest.fixture(scope="module")
def plain(toy, tmp_path_factory):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.S)
    folder, module = tmp_path_factory.mktemp("plain"), types.ModuleType("plain")
    (folder / "config.json").write_text(json.dumps(json.loads(toy.config.read_text()) | {"model_type": "plain"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "plain", module)
        exec(code, vars(module))
        patch.setitem(FAMILIES, "plain", module.FAMILY)
        patch.setattr(TokenizerJson, "template", lambda *_: TEMPLATE)
        patch.setenv("TFBERT_CACHE", str(folder / "cache"))
        start = {"model": folder / "config.json", "vocab": toy.vocab, "train": toy.train, **SHORT}
        with pytest.raises(tfbert.UserError, match="A Plain model has no next-sentence head"):
            tfbert.pretrain(**start, nsp=True, output=folder / "refused")
        with without_graphs():
            model = tfbert.pretrain(**start, steps=3, output=folder / "run")
        yield model


def test_it_is_saved_under_its_own_names_and_fills_masks(plain):
    folder = ModelFolder.find(f"{plain.name}/model")
    assert (folder.content["model_type"], folder.content["architectures"]) == ("plain", ["PlainForMaskedLM"])
    assert "bert" not in " ".join(folder.weight_names)
    assert "# A Plain model" in (folder.path / "README.md").read_text()
    assert len(plain.predict(["ba " * 60 + "[MASK] bi"], top_k=3)[0]["tokens"]) == 3
    assert plain.embed(["ba", "be bi"]).shape == (2, 16)


@pytest.mark.parametrize(("task", "data"), [("classify", "regress"), ("tag", "tag"), ("qa", "qa")])
def test_a_task_learns_alike_packed_and_padded(plain, labelled, tmp_path, eagerly, task, data):
    path = labelled[data].held_out
    flags = {"init_from": plain, "train": path, "steps": 5, **SHORT} | (
        {"regression": True} if data == "regress" else {}
    )
    model = tfbert.finetune(task, **flags, eval=path, batching="pad", output=tmp_path / "padded")
    tfbert.finetune(task, **flags, batching="pack", accumulate=2, output=tmp_path / "packed")
    padded, packed = ([line["loss"] for line in read_metrics(tmp_path / name)] for name in ("padded", "packed"))
    assert packed == pytest.approx(padded, rel=1e-4)
    assert padded[-1] < padded[0]
    assert model.scores["sequences"] >= len(model.predict(read_lines(path))) == 41


def test_rows_follow_the_template_and_the_signature_answers_as_predict(plain, labelled, tmp_path):
    path, task = labelled["qa"].held_out, tfbert.tasks.QuestionAnswering()
    examples = task.examples(path, ModelFolder.find(f"{plain.name}/model").vocabulary(), 32)
    batch = examples.load(np.arange(len(examples.store)), 32, 0)
    question = [VOCABULARY.ids[word] for word in ("bi", "bo")]
    for ids, length in zip(batch["input_ids"].tolist(), batch["attention_mask"].sum(1), strict=True):
        assert (ids[:6], ids[length - 2 : length]) == ([START, COMMA, *question, END, END], [COMMA, END])
    assert (len(examples.histogram), batch["token_type_ids"].any()) == (33, False)

    with without_graphs():
        model = tfbert.finetune("qa", init_from=plain, train=path, steps=2, **SHORT, output=tmp_path / "run")
    records = [{name: row[name] for name in ("question", "context")} for row in read_lines(path)]
    signatures = make_signatures(open_served(model.name, {}, ExportSettings()))
    served = client.query(signatures["serving_default"], records)
    assert_alike([*map(client.as_predicted, served)], model.predict(records))
