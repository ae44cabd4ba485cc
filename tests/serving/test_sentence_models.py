"""`embed` against sentence-transformers' `encode`."""

import json

import numpy as np
import pytest
import tensorflow as tf

import tfbert
from tests.families import write_with_transformers
from tests.support import CONFIG, VOCABULARY, published
from tfbert.commands.models import open_served
from tfbert.config import ExportSettings
from tfbert.modeling import BertEncoder, save_model
from tfbert.serving.signatures import make_signatures

TEXTS = ["ba BEx, bi", " ga ", "", "da de di do du " * 9]


def write_theirs(folder, family, pooling, dense=(), normalize=False, lowercase=False, **general):
    import sentence_transformers
    import torch
    from sentence_transformers.sentence_transformer import modules

    write_with_transformers(family, folder / "encoder", "")
    first = modules.Transformer(str(folder / "encoder"), max_seq_length=20, do_lower_case=lowercase)
    steps = [first, modules.Pooling(16, **pooling)]
    for activation in dense:
        inputs = steps[-1].get_embedding_dimension()
        steps.append(modules.Dense(inputs, 8, activation == "Tanh", getattr(torch.nn, activation)()))
    model = sentence_transformers.SentenceTransformer(modules=steps + [modules.Normalize()] * normalize, **general)
    model.save(str(folder / "model"), create_model_card=False)
    return model, folder / "model"


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "pooling", "more"),
    [
        ("distilbert", {"pooling_mode": "cls"}, {"dense": ["Tanh", "Identity"], "normalize": True}),
        ("modernbert", {"pooling_mode": ["max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]}, {}),
        ("roberta", {"include_prompt": False}, {"prompts": {"a": "bo bu: "}, "default_prompt_name": "a"}),
        ("xlm-roberta", {}, {"lowercase": True}),
    ],
)
def test_modules_length_and_prompt_decide(family, pooling, more, tmp_path):
    theirs, folder = write_theirs(tmp_path, family, pooling, **more)
    expected = type(theirs)(str(folder)).encode(TEXTS)
    np.testing.assert_allclose(tfbert.load(folder).embed(TEXTS), expected, atol=1e-5)
    signature = make_signatures(open_served(str(folder), {}, ExportSettings()))["embed"]
    np.testing.assert_allclose(signature(text=tf.constant(TEXTS))["embedding"], expected, atol=1e-5)


@pytest.mark.peer
def test_flags_overrule(tmp_path):
    theirs, folder = write_theirs(tmp_path, "distilbert", {"pooling_mode": "cls"}, normalize=True, prompts={"q": "bo "})
    ours = tfbert.load(folder)
    np.testing.assert_allclose(ours.embed(TEXTS, prompt_name="q"), theirs.encode(TEXTS, prompt_name="q"), atol=1e-5)
    plain = tfbert.load(tmp_path / "encoder").embed([f"ka {text}" for text in TEXTS], max_length=30)
    found = ours.embed(TEXTS, pooling="mean", normalize=False, max_length=30, prompt="ka ")
    np.testing.assert_allclose(found, plain, atol=1e-6)
    with pytest.raises(tfbert.UserError, match=r"no prompt 'passage'.*'q'"):
        ours.embed(TEXTS, prompt_name="passage")


@pytest.mark.peer
def test_an_export_gives_no_vector_without_a_prompt_unless_that_was_chosen(cli, replaying_here, tmp_path):
    prompts = {"query": "bo ", "document": "bu bu ", "plain": ""}
    theirs, folder = write_theirs(tmp_path, "distilbert", {"include_prompt": False}, prompts=prompts)
    model, texts = tf.saved_model.load(tfbert.load(folder).export(tmp_path / "export")), tf.constant(TEXTS)
    names = ["query", "document", "plain", "query"]
    expected = [theirs.encode(text, prompt_name=name) for text, name in zip(TEXTS, names, strict=True)]
    for signature in (model.signatures["serving_default"], model.signatures["embed"]):
        np.testing.assert_allclose(
            signature(text=texts, prompt_name=tf.constant(names))["embedding"], expected, atol=1e-5
        )
        with pytest.raises(TypeError, match="prompt_name"):
            signature(text=texts)
        with pytest.raises(tf.errors.InvalidArgumentError, match="one of query, document, plain"):
            signature(text=texts, prompt_name=tf.constant([*names[:3], ""]))
    assert not open_served(str(folder), {}, ExportSettings(prompt="", tokenizer=False)).has_prompt
    cli("export", folder, "--no-tokenizer", "--output", tmp_path / "ids").assert_refused("cannot add a prompt")
    cli("export", folder, "--quantize", "int8", "--output", tmp_path / "int8").assert_refused(
        "does not pool its prompts"
    )


@pytest.mark.peer
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",  # The only published MPNet that is tested.
    ],
)
def test_published_models(name):
    import sentence_transformers

    published(name)
    texts = ["A fine film.", "Ein schöner Film, 一部好电影。", json.__doc__]
    error = np.abs(tfbert.load(name).embed(texts) - sentence_transformers.SentenceTransformer(name).encode(texts)).max()
    print(name, f"differs by {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize(
    ("last", "config", "words"),
    [
        ("sentence_transformers.models.LayerNorm", {}, "a LayerNorm module"),
        ("elsewhere.Normalize", {}, "elsewhere.Normalize"),
        ("sentence_transformers.models.Dense", {}, "never opens a pickle"),
        ("sentence_transformers.models.Dense", {"activation_function": "torch.nn.Softmax"}, "torch.nn.Softmax"),
        ("sentence_transformers.models.Dense", {"use_residual": True}, "use_residual"),
    ],
)
def test_an_unknown_module_is_refused(tmp_path, last, config, words):
    save_model(tmp_path, BertEncoder(CONFIG), CONFIG, VOCABULARY)
    kinds = {"": "sentence_transformers.models.Transformer", "1": "sentence_transformers.models.Pooling", "2": last}
    (tmp_path / "modules.json").write_text(json.dumps([{"path": path, "type": kind} for path, kind in kinds.items()]))
    for path, content in {"1": {"pooling_mode_cls_token": True}, "2": config}.items():
        (tmp_path / path).mkdir()
        (tmp_path / path / "config.json").write_text(json.dumps(content))
    with pytest.raises(tfbert.UserError, match=words):
        tfbert.load(tmp_path).embed(["ba"])
