"""Both servers' ways to a bucket, by the commands of their manifests."""

import json
import shlex

import pytest
import yaml

import tfbert
from tests.jobs import wait_until
from tests.kubernetes.manifests import kustomize
from tests.server.clients import ask, curl
from tests.support import ROOT
from tfbert.cli.options import parse
from tfbert.cli.serving import serve, sync
from tfbert.serving.saved_model import upload


def pod_of(folder):
    found = {document["kind"]: document["spec"] for document in yaml.safe_load_all(kustomize(folder))}
    assert found["Service"]["selector"].items() <= found["Deployment"]["template"]["metadata"]["labels"].items()
    return found["Deployment"]["template"]["spec"]


def test_serve_follows_a_bucket_through_an_outage(s3, impatient, exported, monkeypatch):
    [container] = pod_of("base/serve")["containers"]
    flags = parse(container["args"], [serve])[2]
    [secret] = [one["name"] for one in container["env"] if "valueFrom" in one]
    assert (flags.pop("model"), flags.pop("host")) == ("s3://my-bucket/serving/bert", "0.0.0.0")
    monkeypatch.setenv(secret, "s3same")
    command = (ROOT / "docs/kubernetes.md").read_text().rpartition("\ncurl ")[2].partition("```")[0]
    words = shlex.split(command.replace("\\\n", "").replace(f"${secret}", "s3same"))

    upload(exported("qa"), s3 / "bert")
    with tfbert.serve(s3 / "bert", port=0, poll_seconds=0.1, **flags) as url:
        assert ask(url, container["readinessProbe"]["httpGet"]["path"]).status == 200
        failures = []
        s3.proxy.fault = lambda method, key: (
            (failures.append(key) or 500) if key.endswith(".onnx") and method == "GET" else None
        )
        s3.put("bert/2", exported("qa"))
        wait_until(lambda: len(failures) > 1)
        assert "answer" in json.loads(curl(url, words))["predictions"][0]
        s3.proxy.fault = lambda method, key: None
        wait_until(lambda: ask(url, "/info", Authorization="Bearer s3same").content["version"] == 2)
        copies = tfbert.urls.local_cache() / "serving"
        wait_until(lambda: len(list(copies.glob("*/*/saved_model.pb"))) == 1)
    assert not list(copies.iterdir())


def test_sync_keeps_the_two_newest_whole_versions(s3, cli, tmp_path):
    folder = tmp_path / "models"
    cli("sync", s3 / "bert", "--output", folder).assert_refused("no version")
    for number in (1, 2, 9, 10):
        s3.put(f"bert/{number}/variables/data", b"%d" % number)
        if number != 10:
            s3.put(f"bert/{number}/saved_model.pb", b"")
    assert cli("sync", s3 / "bert", "--output", folder).out == f"{folder / '9'}\n"
    assert sorted(path.read_text() for path in folder.glob("*/variables/data")) == ["2", "9"]
    s3.put("bert/10/saved_model.pb", b"")
    s3.put("bert/9/variables/data", b"nine")
    assert tfbert.sync(s3 / "bert", folder) == folder / "10"
    assert sorted(path.read_text() for path in folder.glob("*/variables/data")) == ["10", "nine"]
    s3.delete("bert/10")
    (folder / "2").mkdir()
    with pytest.raises(tfbert.UserError, match="not from `tfbert sync`"):
        tfbert.sync(s3 / "bert", folder)


def test_tensorflow_serving_watches_what_sync_writes():
    pod = pod_of("base/serving-bucket")
    [first], (server, sidecar) = pod["initContainers"], sorted(pod["containers"], key=lambda one: one["name"])
    once, always = (parse(one["args"], [sync])[2] for one in (first, sidecar))
    assert always == once | {"watch": True}
    assert f"--model_base_path={once['output']}" in server["args"]
    for container in (first, server, sidecar):
        assert once["output"].startswith(container["volumeMounts"][0]["mountPath"])
    assert [*pod["volumes"][0]] == ["emptyDir", "name"]
