"""Real clients of a server on loopback."""

import http.client
import json
import re
import shutil
import subprocess
from typing import Any, NamedTuple

import pytest
from prometheus_client.parser import text_string_to_metric_families


class Reply(NamedTuple):
    status: int
    content: Any
    headers: Any


def connect(url):
    return http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)


def reply_on(connection):
    response = connection.getresponse()
    body = response.read()
    connection.close()
    is_json = response.headers["content-type"] == "application/json"
    return Reply(response.status, json.loads(body) if is_json else body.decode(), response.headers)


def ask(url, path, body=None, **headers):
    connection = connect(url)
    content = json.dumps(body) if isinstance(body, dict | list) else body
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("GET" if body is None else "POST", path, content, named)
    return reply_on(connection)


def predictions(url, instances, name="toy", **fields):
    reply = ask(url, f"/v1/models/{name}:predict", {"instances": instances, **fields})
    assert reply.status == 200, reply.content
    return reply.content["predictions"]


def metrics(url):
    """Each sample's value, by its name and then its labels' values."""
    families = text_string_to_metric_families(ask(url, "/metrics").content)
    return {" ".join([one.name, *one.labels.values()]): one.value for family in families for one in family.samples}


def curl(url, words):
    """What curl prints for a command of the docs, with this server in place of the usual port."""
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    words = [re.sub(r"^localhost:8501", url, word) for word in words]
    assert sum(word.startswith(url) for word in words) == 1
    done = subprocess.run(
        ["curl", "--noproxy", "*", "--fail-with-body", *words], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, (words, done.stdout, done.stderr)
    return done.stdout
