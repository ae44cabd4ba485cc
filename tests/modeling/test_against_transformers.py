import numpy as np
import pytest
import tensorflow as tf

from tests.support import BERT_TINY, CONFIG, VOCABULARY, dataset_of, flat, published
from tfbert.config import OptimizerSettings
from tfbert.modeling import BertConfig, ModelFolder, save_model
from tfbert.run.optimizer import make_optimizer
from tfbert.tasks import Pretraining
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.training import Trainer

pytestmark = pytest.mark.peer
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def logits_of(model, inputs):
    positions = np.broadcast_to(np.arange(inputs["input_ids"].shape[1]), inputs["input_ids"].shape)
    return model({**{name: inputs[name].numpy() for name in INPUTS}, "masked_lm_positions": positions})


@pytest.mark.parametrize("name", [BERT_TINY, "google-bert/bert-base-uncased"])
def test_logits_of_published_models(name, torch, transformers):
    folder = published(name)
    ours = PretrainingModel(folder.config)
    assert folder.load_into(ours) == ([], [])
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        ["The capital of France is [MASK].", "Short."],
        ["It lies on the Seine, and has two million inhabitants.", "Unrelated!"],
        padding=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        expected = transformers.BertForPreTraining.from_pretrained(name)(**inputs)
    found, real = logits_of(ours, inputs), inputs["attention_mask"].numpy() == 1
    print(name, "differs by", np.abs(found["mlm"].numpy() - expected.prediction_logits.numpy())[real].max())
    np.testing.assert_allclose(found["mlm"].numpy()[real], expected.prediction_logits.numpy()[real], rtol=0, atol=1e-4)
    np.testing.assert_allclose(found["nsp"], expected.seq_relationship_logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("nsp", "activation"), [(True, "gelu"), (False, "gelu_new"), (False, "relu")])
def test_our_folder_loads_in_transformers(nsp, activation, tmp_path, torch, transformers):
    config = BertConfig(**vars(CONFIG) | {"hidden_act": activation, "initializer_range": 0.5})
    ours = PretrainingModel(config, nsp)
    save_model(tmp_path, ours, config, VOCABULARY)
    architecture = getattr(transformers, *ModelFolder(tmp_path).content["architectures"])
    theirs, report = architecture.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)("BA bex [MASK].", "Bó", return_tensors="pt")
    assert " ".join(VOCABULARY.tokens[i] for i in inputs["input_ids"][0]) == "[CLS] ba be ##x [MASK] . [SEP] bo [SEP]"
    with torch.no_grad():
        np.testing.assert_allclose(logits_of(ours, inputs)["mlm"], theirs(**inputs)[0], rtol=0, atol=1e-4)


def test_a_folder_that_transformers_saved_loads_here(tmp_path, transformers):
    ours = PretrainingModel(CONFIG, nsp=False)
    save_model(tmp_path / "ours", ours, CONFIG, VOCABULARY)
    for kind in (transformers.BertForMaskedLM, transformers.AutoTokenizer):
        kind.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    (tmp_path / "theirs/vocab.txt").unlink(missing_ok=True)
    folder, again = ModelFolder(tmp_path / "theirs"), PretrainingModel(CONFIG, nsp=False, seed=1)
    assert (folder.load_into(again), folder.vocabulary().digest) == (([], []), VOCABULARY.digest)
    np.testing.assert_array_equal(flat(again.get_weights()), flat(ours.get_weights()))


def test_adamw_updates_follow_transformers(toy, torch, transformers):
    folder = published(BERT_TINY)
    examples = Pretraining().examples(toy.train, folder.vocabulary(), 32)
    dataset = dataset_of(examples, steps=8, total_batch_size=8, accumulate=2, num_buckets=2)
    ours = PretrainingModel(folder.config.with_dropout(0.0))
    folder.load_into(ours)
    trainer = Trainer(ours, max_grad_norm=1.0)
    settings = OptimizerSettings(optimizer="adamw", learning_rate=5e-4, warmup_ratio=0, weight_decay=0.5)
    trainer.compile(make_optimizer(settings, 8))
    step = tf.function(trainer.train_step, input_signature=[dataset.element_spec], autograph=False)

    theirs = transformers.BertForPreTraining.from_pretrained(BERT_TINY)  # It comes in evaluation mode: no dropout.
    groups = [[p for p in theirs.parameters() if p.ndim == rank] for rank in (1, 2)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}], 5e-4, eps=1e-6, weight_decay=0.5
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 8)
    for data in dataset:
        batch = {name: torch.tensor(values.numpy()).flatten(0, 1).long() for name, values in data.items()}
        labels = torch.full_like(batch["input_ids"], -100)
        row, slot = batch["masked_lm_weights"].nonzero().T
        labels[row, batch["masked_lm_positions"][row, slot]] = batch["masked_lm_ids"][row, slot]
        next_sentence = batch["next_sentence_labels"].where(batch["next_sentence_weights"] > 0, -100)
        loss = theirs(**{name: batch[name] for name in INPUTS}, labels=labels, next_sentence_label=next_sentence).loss
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        logs = step(data)
        assert float(logs["loss"]) == pytest.approx(loss.item(), rel=1e-5)
        assert float(logs["grad_norm"]) == pytest.approx(norm.item(), rel=1e-4)
