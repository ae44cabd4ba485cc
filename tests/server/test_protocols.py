"""The three APIs against `predict`. The shapes are those of TensorFlow Serving's and TEI's docs and source."""

import base64

import numpy as np
import openai
import pytest
from google.protobuf import json_format
from scipy import special
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

import tfbert
from tests.server.clients import ask, metrics, predictions
from tests.serving.client import as_predicted
from tests.serving.test_answers import TASKS, records_for
from tests.support import CONFIG, VOCABULARY, assert_alike
from tfbert.modeling import BertEncoder, save_model
from tfbert.modeling.sentence_modules import SentenceModules, write_modules
from tfbert.server import exports

PREDICT = "/v1/models/toy:predict"
TEXTS = ["ba be", "", "bi bo bu " * 30, "😀 ga"]
IDS = {"input_ids": [2, 7, 3], "attention_mask": [1, 1, 1], "token_type_ids": [0, 0, 0]}


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def vectors(answer):
    assert [one.index for one in answer.data] == list(range(len(answer.data)))
    return np.array([one.embedding for one in answer.data])


@pytest.mark.parametrize("task", TASKS)
def test_an_export_answers_as_predict_from_its_onnx_file(served, models, labelled, task):
    url, records = served(task), records_for(task, labelled)
    assert ask(url, "/info").content["runtime"] == ("tensorflow" if task == "fill-mask" else "onnx")
    expected = tfbert.load(models(task)).predict(records, precision="float32")
    assert_alike([as_predicted(row) for row in predictions(url, records)], expected)
    assert metrics(url)["tfbert_truncated_answers_total"] >= sum(row["truncated"] for row in expected)


def test_long_rows_go_to_the_saved_model_and_come_back_in_their_places(served, labelled, monkeypatch):
    records = records_for("tag", labelled)
    expected = predictions(served("tag"), records)
    monkeypatch.setattr(exports, "_LONGEST_FOR_ONNX", 20)
    assert_alike(predictions(served("tag"), records), expected)


def test_rows_columns_and_base64_say_the_same(served):
    url = served("classify")
    rows = predictions(url, [{"text": text} for text in TEXTS])
    encoded = [{"b64": base64.b64encode(text.encode()).decode()} for text in TEXTS]
    for instances in (TEXTS, encoded, [{"text": one} for one in encoded]):
        assert predictions(url, instances) == rows
    for inputs in (TEXTS, {"text": TEXTS}, encoded):
        for path in (PREDICT, "/v1/models/toy/versions/1:predict"):
            outputs = ask(url, path, {"inputs": inputs, "signature_name": ""}).content["outputs"]
            assert outputs == {name: [row[name] for row in rows] for name in rows[0]}
    assert_alike(predictions(url, [{"b64": "/w=="}]), predictions(url, ["\ufffd"]))


def test_other_signatures_are_chosen_by_name_and_a_single_output_has_none(served, models):
    url = served("classify")
    found = predictions(url, TEXTS, signature_name="embed")
    np.testing.assert_allclose(
        [row["embedding"] for row in found], tfbert.load(models("classify")).embed(TEXTS), atol=1e-5
    )
    ids = IDS | {"input_ids": [VOCABULARY.cls_id, VOCABULARY.tokens.index("ba"), VOCABULARY.sep_id]}
    [logits] = predictions(url, [ids], signature_name="token_ids")
    assert_alike(special.softmax(logits).tolist(), predictions(url, ["ba"])[0]["probabilities"])
    columns = {"signature_name": "token_ids", "inputs": {name: [row] for name, row in ids.items()}}
    assert ask(url, PREDICT, columns).content == {"outputs": [logits]}


@pytest.mark.parametrize("task", ["regress", "rerank"])
def test_status_and_metadata_are_tensorflow_servings_messages(served, task):
    for path in ("/v1/models/toy", "/v1/models/toy/versions/1"):
        status = json_format.ParseDict(ask(served(task), path).content, get_model_status_pb2.GetModelStatusResponse())
        assert [(one.version, one.state) for one in status.model_version_status] == [(1, 30)]  # AVAILABLE
        content = ask(served(task), f"{path}/metadata").content
        assert content["model_spec"] == {"name": "toy", "signature_name": "", "version": "1"}
        found = json_format.ParseDict(content["metadata"]["signature_def"], get_model_metadata_pb2.SignatureDefMap())
        assert found.signature_def.keys() >= {"serving_default", "embed", "token_ids"}
        default = content["metadata"]["signature_def"]["signature_def"]["serving_default"]
        assert (default["method_name"], {*default["inputs"]}) == ("tensorflow/serving/predict", {"text", "text_pair"})
        assert default["inputs"]["text"]["dtype"] == "DT_STRING"
        assert default["inputs"]["text"]["tensor_shape"] == {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/models/other:predict", {"instances": ["a"]}, 404, "only the model 'toy'"),
        ("/v1/models/toy/versions/2:predict", {"instances": ["a"]}, 404, "Version 1 is"),
        ("/v1/models/toy/versions/x", None, 404, "Version 1 is"),
        ("/v1/models/toy/labels/stable:predict", {"instances": ["a"]}, 400, "no labels"),
        ("/v1/models/toy:classify", {"examples": []}, 400, ":predict"),
        ("/predict", {}, 404, "/v1/models/NAME:predict"),
        (PREDICT, None, 405, "POST"),
        (PREDICT, {"text": "a"}, 400, '"instances" or "inputs"'),
        (PREDICT, {"instances": ["a"], "inputs": ["a"]}, 400, '"instances" or "inputs"'),
        (PREDICT, {"instances": "a"}, 400, "must be a list"),
        (PREDICT, {"instances": []}, 400, "no rows"),
        (PREDICT, {"instances": ["a", None]}, 400, "Item 1"),
        (PREDICT, {"instances": [["a"]]}, 400, "Item 0"),
        (PREDICT, {"instances": ["a", {"text": "a"}]}, 400, "Instance 0"),
        (PREDICT, {"instances": [{"text": "a", "text_pair": "b"}]}, 400, "exactly these keys: text"),
        (PREDICT, {"inputs": {"text": ["a"], "text_pair": ["b"]}}, 400, "exactly these keys: text"),
        (PREDICT, {"instances": [{"b64": "!"}]}, 400, "Base64"),
        (PREDICT, {"inputs": {"text": "a"}}, 400, "a list"),
        (PREDICT, {"instances": ["a"], "signature_name": "x"}, 400, "embed, serving_default, token_ids"),
        *(
            (PREDICT, {"signature_name": "token_ids", "instances": rows}, 400, words)
            for rows, words in [
                ([IDS | {"input_ids": [2, 10**6, 3]}], "input_ids must be 0 to"),
                ([IDS | {"input_ids": [2, 10**12, 3]}], "32-bit"),
                ([IDS | {"input_ids": [2, 7.5, 3]}], "integers"),
                ([IDS | {"input_ids": [2, 3]}], "same shape"),
                ([IDS, IDS | {"input_ids": [2, 3]}], "one length"),
                ([{name: [] for name in IDS}], "must have 1 to"),
            ]
        ),
    ],
)
def test_a_bad_request_gets_its_cause(served, path, body, status, words):
    reply = ask(served("classify"), path, body)
    assert (reply.status, reply.content.keys()) == (status, {"error"})
    assert words in reply.content["error"]


def test_openais_client_gets_the_vectors_of_predict(served, models):
    client, model = client_of(served("embed")), tfbert.load(models("embed"))
    for options in ({}, {"encoding_format": "float"}, {"dimensions": 3}):  # By itself it asks for Base64.
        answer = client.embeddings.create(input=TEXTS, model="text-embedding-3-small", **options)
        np.testing.assert_allclose(vectors(answer), model.embed(TEXTS, dimensions=options.get("dimensions")), atol=1e-5)
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("toy", 4 + 2 + 32 + 4, 42)
    assert [one.model_extra for one in answer.data] == [{}, {}, {"truncated": True}, {}]
    assert len(client.embeddings.create(input="ba", model="toy").data) == 1
    assert [one.id for one in client.models.list()] == ["toy"]
    for options, words in [
        ({"input": [[1, 2]]}, "another tokenizer"),
        ({"input": []}, "one or more"),
        ({"input": "a", "dimensions": 999}, "must be 1 to"),
        ({"input": "a", "encoding_format": "int8"}, "float or base64"),
        ({"input": "a", "extra_body": {"prompt_name": "query"}}, "has no prompts"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            client.embeddings.create(model="toy", **options)


@pytest.mark.slow
@pytest.mark.usefixtures("replaying_here")
def test_prompts_reach_an_8_bit_file_and_none_is_guessed(tmp_path):
    save_model(tmp_path / "e5", BertEncoder(CONFIG), CONFIG, VOCABULARY)
    prompts = {"query": "bo ", "document": "bu bu ", "other": "ga ga ga "}
    write_modules(tmp_path / "e5", SentenceModules(prompts=prompts), CONFIG.hidden_size)
    model = tfbert.load(tmp_path / "e5")
    with tfbert.serve(model.export(tmp_path / "export", quantize="int8"), port=0) as url:
        info, create = ask(url, "/info").content, client_of(url).embeddings.create
        assert (info["name"], info["runtime"]) == ("export", "int8")
        for name in prompts:
            found = vectors(create(input=TEXTS, model="e5", extra_body={"prompt_name": name}))
            assert 1e-5 < np.abs(found - model.embed(TEXTS, prompt_name=name)).max() < 0.03
        for extra, words in [({}, "has prompts"), ({"prompt_name": "x"}, "one of query, document, other")]:
            with pytest.raises(openai.BadRequestError, match=words):
                create(input="ba", model="e5", extra_body=extra)


def test_rerank_orders_as_rank_does(served, models):
    url, texts = served("rerank"), ["ga", "ga bu bu bu", "", "bi " * 50]
    expected = tfbert.load(models("rerank")).rank("ba be", texts)
    expected = [row | ({"truncated": True} if row["index"] == 3 else {}) for row in expected]
    request = {"query": "ba be", "texts": texts}
    assert_alike(ask(url, "/rerank", request).content, expected)
    raw = ask(url, "/rerank", request | {"raw_scores": True, "return_text": True}).content
    assert [row["text"] for row in raw] == [texts[row["index"]] for row in expected]
    assert_alike(special.expit([row["score"] for row in raw]).tolist(), [row["score"] for row in expected])
    assert predictions(url, [{"text": "a", "text_pair": "b"}])[0].keys() == {"score", "truncated"}
    for server, more, status, kind in [
        (url, {"texts": []}, 400, "Empty"),
        (url, {"query": None}, 422, "Validation"),
        (url, {"truncate": False}, 422, "Validation"),
        (url, {"truncation_direction": "Left"}, 422, "Validation"),
        (served("embed"), {}, 424, "Backend"),
    ]:
        reply = ask(server, "/rerank", request | more)
        assert (reply.status, reply.content["error_type"]) == (status, kind)
