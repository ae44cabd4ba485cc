"""A reranker's gradient: in any layout, and against PyTorch."""

import random

import pytest

from tests.labelled import embed, write_lines
from tests.support import CONFIG, VOCABULARY
from tests.tasks.embed.test_gradient import assert_same_step
from tests.training.layouts import reranking_step
from tfbert.modeling import save_model
from tfbert.tasks import Rerank
from tfbert.tasks.rerank.model import RerankHead


def draw_lists(count=12):
    """Each query has two to four documents, with grades from 0 to 2."""
    draw = random.Random(0)
    queries = dict.fromkeys(embed(draw)["anchor"] for _ in range(count))
    return {
        query: {embed(draw)["positive"]: grade for grade in [2, 0, 1, 0][: 2 + n % 3]}
        for n, query in enumerate(queries)
    }


def write_start(folder):
    rows = [{"query": q, "passage": text, "score": x} for q, own in draw_lists().items() for text, x in own.items()]
    write_lines(folder / "lists.jsonl", rows)
    head = RerankHead(architectures=["BertForSequenceClassification"])
    save_model(folder, Rerank().with_head(head).model(CONFIG), CONFIG, VOCABULARY)
    return folder


@pytest.fixture(scope="module")
def start(made_once):
    return made_once("reranking", write_start)


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_lists_across_micro_batches_change_nothing_with_dropout_on(start, xla):
    assert_same_step(reranking_step(start, 5, xla=xla), reranking_step(start, 1))


@pytest.mark.peer
@pytest.mark.parametrize("loss", ["binary_cross_entropy", "listwise"])
def test_the_gradient_is_that_of_pytorch(start, loss, eagerly):
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(start).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    terms = []
    for query, own in draw_lists().items():
        logits = model(**tokenizer([query] * len(own), list(own), padding=True, return_tensors="pt")).logits[:, 0]
        labels = torch.tensor(list(own.values())) / 2
        if loss == "listwise":
            terms.append(torch.nn.functional.cross_entropy(logits, labels / labels.sum())[None])
        else:
            terms.append(torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none"))
    (total := torch.cat(terms).mean()).backward()
    gradients = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    found = reranking_step(start, 3, dropout=0, loss=loss)
    assert gradients.keys() == found[2].keys()
    assert_same_step(found, (None, total.item(), gradients))
