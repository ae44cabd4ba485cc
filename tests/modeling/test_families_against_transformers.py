import json

import numpy as np
import pytest
import tensorflow as tf

from tests.families import FAMILIES, write_with_transformers
from tests.support import published, relative_error
from tfbert.commands.models import open_served, task_of
from tfbert.config import ExportSettings
from tfbert.modeling import ModelFolder, attention, save_model, segments
from tfbert.modeling.weights import named_weights

pytestmark = pytest.mark.peer
HEADS = ["ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
TEXTS = ["ba bex, bi  bo bu da de di dox du fa fe fi fo fu.", "ga"], ["ge gi go", "ka kexy"]


def their_logits(outputs):
    import torch

    if "start_logits" in outputs:
        return torch.stack([outputs.start_logits, outputs.end_logits], -1)
    return outputs[0]


def our_logits(served, inputs):
    found = served.pipeline.logits(served.model, {name: tf.constant(x.numpy(), tf.int32) for name, x in inputs.items()})
    return tf.stack([*found.values()], -1) if "start_logits" in found else next(iter(found.values()))


def inputs_for(folder, *texts, **options):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt", **options)


def assert_same_logits_and_gradients(theirs, folder, texts):
    """The loss weighs each real logit at random."""
    import torch

    served, inputs = open_served(str(folder), {}, ExportSettings()), inputs_for(folder, *texts)
    inputs.pop("token_type_ids", None)
    expected = their_logits(theirs(**inputs))
    real = inputs["attention_mask"][..., None] if expected.ndim == 3 else torch.ones(1)
    weights = torch.randn_like(expected) * real
    (expected * weights).sum().backward()
    with tf.GradientTape() as tape:
        found = our_logits(served, inputs)
        loss = tf.reduce_sum(found * weights.numpy())
    assert relative_error([found * real.numpy()], [(expected * real).detach().numpy()]) < 1e-5
    ours, family = named_weights(served.model), ModelFolder(folder).family
    gradients = dict(zip(ours, map(tf.convert_to_tensor, tape.gradient(loss, [*ours.values()])), strict=True))
    wanted = {family.weight_name(name): x.grad.numpy() for name, x in theirs.named_parameters() if x.grad is not None}
    if family.tied_decoder in wanted:
        wanted[family.token_weights[0]] = wanted.pop(family.tied_decoder)
    assert gradients.keys() == wanted.keys()
    largest = max(np.abs(gradient).max() for gradient in wanted.values())
    for name in wanted:
        np.testing.assert_allclose(gradients[name], wanted[name], rtol=0, atol=1e-5 * largest, err_msg=name)
    return served, inputs, expected


@pytest.mark.parametrize("head", [*HEADS, ""])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_and_the_way_back(family, head, tmp_path):
    import torch
    import transformers

    theirs = write_with_transformers(family, tmp_path / "theirs", head)
    served, inputs, expected = assert_same_logits_and_gradients(theirs, tmp_path / "theirs", TEXTS)
    if not head:
        assert task_of(ModelFolder(tmp_path / "theirs")) is None
        return
    (folder := tmp_path / "ours").mkdir()
    save_model(folder, served.model, served.encoder.config, served.vocabulary)
    again, report = getattr(transformers, f"AutoModel{head}").from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert type(again) is type(theirs)
    assert not any(report.values()), report
    saved = inputs_for(folder, *TEXTS)
    assert saved.keys() == inputs.keys()
    torch.testing.assert_close(their_logits(again(**saved)), expected)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("modernbert", dict.fromkeys(["norm_bias", "mlp_bias", "attention_bias", "classifier_bias"], True)),
        ("modernbert", {"layer_types": ["sliding_attention", "full_attention"], "local_rope_theta": 3.0}),
        ("modernbert", {"classifier_pooling": "cls", "hidden_activation": "silu", "classifier_activation": "relu"}),
        ("roberta", {"type_vocab_size": 2, "hidden_act": "gelu_new"}),
        ("distilbert", {"activation": "relu", "sinusoidal_pos_embds": True}),
    ],
)
def test_keys_that_change_the_arithmetic(family, keys, tmp_path):
    theirs = write_with_transformers(family, tmp_path, "ForSequenceClassification", **keys)
    assert_same_logits_and_gradients(theirs, tmp_path, TEXTS)


@pytest.mark.parametrize("family", ["modernbert", "mpnet"])
def test_long_rows(family, tmp_path):
    theirs = write_with_transformers(family, tmp_path, "ForTokenClassification", max_position_embeddings=700)
    _, inputs, _ = assert_same_logits_and_gradients(theirs, tmp_path, [[" ".join(TEXTS[0] * 30), TEXTS[0][0]]])
    assert inputs["input_ids"].shape[1] > max(segments.LONG, 2 * attention.CHUNK)


@pytest.mark.parametrize(
    "name",
    [
        "answerdotai/ModernBERT-base",
        "distilbert/distilroberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
)
def test_published_models(name):
    import torch
    import transformers

    folder = published(name)
    served = open_served(name, {}, ExportSettings())
    architecture = folder.content["architectures"][0] if task_of(folder) else "AutoModel"
    theirs = getattr(transformers, architecture).from_pretrained(name)
    first, second = ["The capital of France is Paris.", "Short."], ["It lies on the Seine, and is large.", "Unrelated!"]
    batches = [inputs_for(name, first, second)]
    if folder.config.max_length > 1000:
        batches.append(inputs_for(name, [json.__doc__ * 2, first[0]], truncation=True, max_length=1000))
        assert batches[-1]["input_ids"].shape[1] == 1000
    for inputs in batches:
        with torch.no_grad():
            expected = their_logits(theirs(**inputs)).numpy()
        real = inputs["attention_mask"].numpy() == 1 if expected.ndim == 3 else slice(None)
        errors = np.abs(our_logits(served, inputs).numpy() - expected)[real].max(-1) / np.abs(expected[real]).max()
        print(name, tuple(inputs["input_ids"].shape), f"differs by {errors.max():.1e} of the largest logit")
        # At about one token in a thousand, ModernBERT-base magnifies rounding: PyTorch's own float32 is then 2e-4 off.
        assert (errors > 1e-4).sum() <= len(errors) // 300
        assert errors.max() < 1e-3
