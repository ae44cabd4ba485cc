"""Keys, limits, the queue and signals."""

import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfbert
from tests.jobs import Job, wait_until
from tests.server.clients import ask, connect, metrics, predictions, reply_on
from tests.support import assert_alike
from tfbert.server import batching, call, guard
from tfbert.server.model import Signature
from tfbert.serving.onnx_model import _chunks

PREDICT = "/v1/models/toy:predict"
BODY = {"instances": ["ba"]}


@pytest.fixture
def small(served):
    return served("classify", max_queue=6, max_rows=8, max_body_bytes=20_000)


@pytest.fixture
def gate(monkeypatch):
    """Until it is set, no batch ends. A batch with the text `secret` fails, and its error quotes that."""
    gate, compute = threading.Event(), Signature.__call__
    gate.batches = []

    def held(signature, inputs):
        gate.batches.append(len(inputs["text"]))
        assert gate.wait(300)
        if b"secret" in inputs["text"]:
            raise RuntimeError("secret")
        return compute(signature, inputs)

    monkeypatch.setattr(Signature, "__call__", held)
    yield gate
    gate.set()


def begin(url, body):
    """A request whose last byte has not been sent."""
    connection = connect(url)
    connection.request("POST", PREDICT, body[:-1], {"Content-Length": len(body)})
    return connection


def test_mistakes_are_told_before_anything_is_served(cli, exported, models, monkeypatch, tmp_path):
    export = exported("classify")
    for host in ("0.0.0.0", "", "::", "localhost.example"):
        cli("serve", export, "--host", host).assert_refused("TFBERT_API_KEY", "--no-api-key")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("serve", export, "--port", taken.getsockname()[1]).assert_refused("in use", "another --port")
    for model, flags, words in [
        (export, ["--max-length", 9], "fixed in an export"),
        (export, ["--runtime", "int8"], "--quantize int8"),
        (export, ["--host", "localhost:1"], "with --port"),
        (export, ["--name", "a/b"], "slash"),
        (models("classify"), ["--runtime", "onnx"], "is for exports"),
        (tmp_path, [], "neither a model nor an export"),
    ]:
        cli("serve", model, "--port", 0, *flags).assert_refused(words)
    monkeypatch.setenv("TFBERT_API_KEY", "k")
    cli("serve", export, "--no-api-key").assert_refused("Unset it")
    cli("serve", export, "--api-key", "secret").assert_refused("variable TFBERT_API_KEY")


def test_with_a_key_only_health_and_the_page_are_open(exported, monkeypatch):
    monkeypatch.setenv("TFBERT_API_KEY", "s3same\n")
    with tfbert.serve(exported("classify"), port=0, name="toy", runtime="tensorflow") as url:
        posts = dict.fromkeys([PREDICT, "/v1/embeddings", "/rerank"], BODY)
        gets = dict.fromkeys(["/metrics", "/info", "/v1/models", "/v1/models/toy", "/v1/models/toy/metadata"])
        for path, body in (posts | gets).items():
            for headers in ({}, {"Authorization": "Bearer s3sam"}, {"Authorization": "Bearer é"}):
                assert ask(url, path, body, **headers).status == 401
        assert ask(url, PREDICT, BODY, Authorization="Bearer s3same", Host="models.example").status == 200
        assert [ask(url, path).status for path in ("/health", "/")] == [200, 200]


def test_without_a_key_no_other_sites_page_gets_through(small):
    for headers in ({"Host": "rebound.example:8501"}, {"Origin": "https://elsewhere.example"}, {"Origin": "null"}):
        assert ask(small, PREDICT, BODY, **headers).status == 403
    for host in ("localhost:1", "[::1]:1", "127.0.0.1"):
        assert ask(small, PREDICT, BODY, Host=host, Origin=f"http://{host}").status == 200


def test_each_limit_is_named(small, monkeypatch):
    for body, headers, status, words in [
        ({"instances": ["a"] * 9}, {}, 413, "takes 8"),
        ({"instances": ["a" * 20_000]}, {}, 413, "20,000 bytes"),
        (iter([b" " * 9000] * 3), {}, 413, "20,000 bytes"),  # In chunks, with no length told.
        (b"", {"Content-Length": 10**12}, 413, "20,000 bytes"),
        (b'{"x": ' + b"[" * 2000 + b"]" * 2000 + b"}", {}, 400, "depth"),
        (b'{"instances": ["caf\xe9"]}', {}, 400, "0xe9 in position 19"),
        (b"[]", {}, 400, "object"),
        (BODY, {"Content-Encoding": "gzip"}, 415, "compression"),
    ]:
        reply = ask(small, PREDICT, body, **headers)
        assert (reply.status, words in reply.content["error"]) == (status, True), reply
    assert ask(small, PREDICT, json.dumps(BODY).encode("utf-8-sig")).status == 200
    monkeypatch.setattr(call, "MOST_VALUES", 10)
    assert "would have 14 values" in ask(small, PREDICT, {"instances": ["a", "b"]}).content["error"]
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.01)
    assert reply_on(begin(small, b"{}")).status == 408
    assert metrics(small)["tfbert_queue_requests"] == 0


def test_waiting_requests_share_a_batch_and_a_full_queue_answers_at_once(small, gate):
    texts = [[f"{'ba ' * count}be"] * count for count in range(1, 7)]
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(predictions, small, own) for own in texts]
        wait_until(lambda: metrics(small)["tfbert_queue_requests"] == 6)
        refused = ask(small, PREDICT, BODY)
        assert (refused.status, refused.headers["Retry-After"], ask(small, "/health").status) == (429, "1", 200)
        gate.set()
        together = [future.result() for future in futures]
    assert sum(gate.batches) == 21
    assert len(gate.batches) < 6
    assert_alike(together, [predictions(small, own) for own in texts])
    counted = metrics(small)
    assert counted["tfbert_requests_total predict 429"] == 1
    assert counted["tfbert_request_seconds_count predict"] == counted["tfbert_requests_total predict 200"]


def test_a_request_that_fails_its_batch_touches_no_other_and_is_not_logged(small, gate, capfd):
    with ThreadPoolExecutor(6) as pool:
        futures = []
        for text in ("ba", "be", "bi", "secret", "bo"):
            futures.append(pool.submit(ask, small, PREDICT, {"instances": [text]}))
            wait_until(lambda: metrics(small)["tfbert_queue_requests"] == len(futures))
        gate.set()
    assert [future.result().status for future in futures] == [200, 200, 200, 500, 200]
    assert max(gate.batches) > 1
    logged = "".join(capfd.readouterr())
    assert ("RuntimeError" in logged, "secret" in logged) == (True, False)


def test_a_large_request_goes_in_pieces_and_ends_when_its_client_has_left(small, gate, monkeypatch):
    monkeypatch.setattr(batching, "BATCH_TOKENS", 4)
    connection = connect(small)
    connection.request("POST", PREDICT, json.dumps({"instances": ["ba"] * 8}))
    wait_until(lambda: gate.batches)
    connection.close()
    assert metrics(small)["tfbert_queue_requests"] == 1
    gate.set()
    wait_until(lambda: "tfbert_requests_total predict 499" in metrics(small))
    assert gate.batches == [2]
    texts = ["ba ba ba", "be be be"] * 4
    assert_alike(predictions(small, texts), [predictions(small, [text])[0] for text in texts])


@given(st.lists(st.integers(1, 1500), min_size=1, max_size=60))
def test_chunks_hold_each_row_once_and_are_bounded(lengths):
    lengths = np.array(lengths)
    chunks = list(_chunks(lengths))
    assert sorted(np.concatenate(chunks)) == list(range(len(lengths)))
    for chunk in chunks:
        assert lengths[chunk[0]] == lengths[chunk].max()
        assert len(chunk) * lengths[chunk[0]] <= 2048


def test_sigterm_finishes_what_was_accepted(exported):
    with Job(["-m", "tfbert", "serve", exported("classify"), "--port", 0, "--name", "toy"]) as job:
        job.wait_for(lambda: "Serving" in job.text())
        [url] = re.findall(r"http://\S+", job.text())
        assert job.addresses() == {"127.0.0.1"}
        body = json.dumps({"instances": ["secret ba ba ba"]}).encode()
        connection = begin(url, body)
        assert ask(url, "/secret?secret", b"secret").status == 404
        wait_until(lambda: metrics(url)["tfbert_queue_requests"] == 1)
        job.process.send_signal(signal.SIGTERM)

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", connection.port))

        job.wait_for(is_closed)
        connection.send(body[-1:])
        assert reply_on(connection).content["predictions"][0]["label"] == "good"
        outcome = job.outcome()
    assert (outcome.code, outcome.out, "secret" in outcome.err) == (0, f"{url}\n", False)


def test_a_second_ctrl_c_does_not_wait_for_a_slow_client(exported):
    with Job(["-m", "tfbert", "serve", exported("classify"), "--port", 0, "--name", "toy"]) as job:
        job.wait_for(lambda: "Serving" in job.text())
        [url] = re.findall(r"http://\S+", job.text())
        connection = begin(url, json.dumps({"instances": ["ba"]}).encode())
        wait_until(lambda: metrics(url)["tfbert_queue_requests"] == 1)
        job.process.send_signal(signal.SIGINT)
        job.wait_for(lambda: "Finishing" in job.text())
        job.process.send_signal(signal.SIGINT)
        outcome = job.outcome()
        with pytest.raises(ConnectionError):  # Had the server waited, it would have answered 408.
            connection.getresponse()
    assert (outcome.code, "Traceback" in outcome.err) == (130, False)
