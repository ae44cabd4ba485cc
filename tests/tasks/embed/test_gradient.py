"""The gradient of the whole batch: in any layout, and against sentence-transformers' losses and NumPy."""

import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tests.jobs import run_job
from tests.labelled import embed, write_lines
from tests.support import CONFIG, VOCABULARY, horovodrun, relative_error
from tests.training.layouts import embedding_step
from tfbert.distributed import connect
from tfbert.losses.contrastive import contrastive
from tfbert.losses.distillation import similarity_divergence
from tfbert.modeling import BertEncoder, save_model
from tfbert.tasks.embed.model import in_blocks
from tfbert.training import trainer


@pytest.fixture(scope="module")
def start(made_once):
    """A model folder, with 70 pairs that have up to two negatives, and some equal texts."""

    def write(folder):
        draw = random.Random(0)
        rows = [embed(draw) | {"negative": [embed(draw)["positive"] for _ in range(n % 3)]} for n in range(70)]
        rows[1]["anchor"], rows[3]["positive"] = rows[0]["anchor"], rows[2]["positive"]
        write_lines(folder / "pairs.jsonl", rows)
        save_model(folder, BertEncoder(CONFIG), CONFIG, VOCABULARY)

    return made_once("embedding", write)


@pytest.fixture(scope="module")
def at_once(start):
    return embedding_step(start / "pairs.jsonl", start, 1)


def assert_same_step(found, expected, tolerance=1e-5):
    assert found[1] == pytest.approx(expected[1], rel=tolerance)
    error = relative_error([found[2][name] for name in expected[2]], expected[2].values())
    print(f"Relative error of the gradient: {error:.1e}")
    assert error < tolerance


@pytest.mark.parametrize("way", ["graph", *(pytest.param(way, marks=pytest.mark.slow) for way in ("stages", "whole"))])
def test_accumulation_changes_nothing_with_dropout_on(start, at_once, way, monkeypatch):
    if way == "whole":  # As for a GPU.
        monkeypatch.setattr(trainer, "for_cpu", lambda: False)
    assert_same_step(embedding_step(start / "pairs.jsonl", start, 4, xla=way != "graph"), at_once)


def test_dropout_is_on_and_float16_is_unscaled(start, at_once, eagerly):
    without = embedding_step(start / "pairs.jsonl", start, 1, dropout=0)
    assert relative_error(without[2].values(), at_once[2].values()) > 0.1
    assert_same_step(embedding_step(start / "pairs.jsonl", start, 2, dtype="mixed_float16"), at_once, 2e-2)


@pytest.mark.cluster
def test_two_ranks_have_the_gradient_of_one(start, at_once, tmp_path):
    outcome = run_job([*horovodrun(), "-m", __name__, start, tmp_path])
    assert outcome.code == 0, outcome.err
    for rank in (0, 1):
        assert_same_step(pickle.loads((tmp_path / str(rank)).read_bytes()), at_once)


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["triplets", "scored"])
def test_the_gradient_is_that_of_sentence_transformers(start, kind, tmp_path, eagerly):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses as theirs

    draw = random.Random(1)
    rows = list({frozenset(row["anchor"].split()): row for row in (embed(draw) for _ in range(120))}.values())[:70]
    for row in rows:
        row |= {"score": draw.randrange(6)} if kind == "scored" else {"negative": embed(draw)["positive"]}
    found = embedding_step(write_lines(tmp_path / "a.jsonl", rows), start, 4, dropout=0, matryoshka="8,4")

    model, batch = SentenceTransformer(str(start)).eval(), [rows[index] for index in found[0]]
    inner = theirs.CoSENTLoss(model) if kind == "scored" else theirs.MultipleNegativesRankingLoss(model)
    columns = [model.preprocess([row[name] for row in batch]) for name in rows[0] if name != "score"]
    loss = theirs.MatryoshkaLoss(model, inner, [16, 8, 4])(
        columns, torch.tensor([row.get("score", 0) for row in batch])
    )
    loss.backward()
    weights = model[0].auto_model.named_parameters()
    gradients = {f"bert.{name}": weight.grad.numpy() for name, weight in weights if weight.grad is not None}
    assert gradients.keys() == found[2].keys()
    assert_same_step(found, (None, loss.item(), gradients))


def units(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def of_units(loss, whole, scale):
    return lambda vectors, rows: loss(tf.math.l2_normalize(vectors, -1), whole, scale, rows)


@pytest.mark.parametrize("seed", range(3))
def test_no_text_that_belongs_with_an_anchor_is_its_negative(seed):
    draw = np.random.default_rng(seed)
    texts, vectors = draw.integers(1, 12, (9, 3)), draw.normal(size=(9, 3, 5)).astype(np.float32)
    texts[::2, 2] = texts[-1] = 0  # Pairs without a negative, and a short batch.
    terms = []
    for row, (anchor, _, _) in enumerate(texts[:-1]):
        friends = {0, anchor, *texts[texts[:, 0] == anchor, 1]}
        others = [vectors[index, place] for index in range(9) for place in (1, 2) if texts[index, place] not in friends]
        logits = 20 * units(np.array([vectors[row, 1], *others])) @ units(vectors[row, 0])
        terms.append(scipy.special.logsumexp(logits) - logits[0])
    whole = {"text": tf.constant(texts, tf.int32), "has_text": tf.constant(texts > 0, tf.int32)}
    (loss, gradient), (_, in_one) = (
        in_blocks(of_units(contrastive, whole, 20), tf.constant(vectors), block) for block in (4, 9)
    )
    assert float(loss) == pytest.approx(np.mean(terms), rel=1e-5)
    np.testing.assert_allclose(gradient, in_one, atol=1e-5)
    assert not gradient.numpy()[texts == 0].any()


def test_a_student_is_drawn_to_the_teachers_neighbours():
    draw = np.random.default_rng(0)
    ours, taught = (draw.normal(size=(5, 2, size)).astype(np.float32) for size in (4, 7))
    has_text = np.array([[1, 1], [1, 0], [1, 1], [1, 0], [0, 0]], bool)
    others = ~np.eye(has_text.sum(), dtype=bool)
    wanted, found = (
        scipy.special.softmax((10 * units(x[has_text]) @ units(x[has_text]).T)[others].reshape(6, 5), 1)
        for x in (taught, ours)
    )
    whole = {"has_text": tf.constant(has_text, tf.int32), "teacher_vector": tf.constant(taught * has_text[..., None])}
    loss, _ = in_blocks(of_units(similarity_divergence, whole, 10), tf.constant(ours), 2)
    assert float(loss) == pytest.approx(scipy.special.rel_entr(wanted, found).sum(1).mean(), rel=1e-5)


if __name__ == "__main__":
    ranks, folder = connect(), Path(sys.argv[1])
    Path(sys.argv[2], str(ranks.rank)).write_bytes(
        pickle.dumps(embedding_step(folder / "pairs.jsonl", folder, 2, ranks))
    )
