import json
import os
import urllib.parse
import urllib.request
import uuid

import pytest

from tests.storage.server import Proxy, free_ports, installed, serving
from tfbert.tracking import follower

PASSWORD = "hush-hush"


class Experiment:
    """What the server holds of one test, read without MLflow's client. tfbert reaches it through the `proxy`."""

    def __init__(self, endpoint, proxy, name):
        self.proxy, self._endpoint = proxy, endpoint
        self.name, self.id = name, self.ask("experiments/create", {"name": name})["experiment_id"]

    def ask(self, path, body=None):
        request = urllib.request.Request(f"{self._endpoint}/api/2.0/mlflow/{path}", body and json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def runs(self):
        """Each with its status, and its params, tags and latest metrics as dicts."""

        def simple(run):
            data = {kind: {one["key"]: one["value"] for one in found} for kind, found in run["data"].items()}
            return run["info"] | {"metrics": {}} | data

        return [*map(simple, self.ask("runs/search", {"experiment_ids": [self.id]}).get("runs", []))]

    @property
    def run(self):
        [run] = self.runs()
        return run

    def curve(self, name):
        """Every point as (step, value), by step and then by time."""
        query = urllib.parse.urlencode({"run_id": self.run["run_id"], "metric_key": name, "max_results": 9999})
        points = self.ask(f"metrics/get-history?{query}").get("metrics", [])
        return [(one["step"], one["value"]) for one in sorted(points, key=lambda one: (one["step"], one["timestamp"]))]

    def has_step(self, step):
        return bool(self.runs()) and step in dict(self.curve("loss"))


@pytest.fixture(scope="session")
def mlflow_endpoint(tmp_path_factory):
    program, folder, [port] = installed("mlflow/bin/mlflow"), tmp_path_factory.mktemp("mlflow"), free_ports(1)
    command = [program, "server", "--host=127.0.0.1", f"--port={port}", "--workers=1", "--no-serve-artifacts"]
    command += ["--backend-store-uri=sqlite:///mlflow.db"]
    # It gets no other programs, files or hosts to turn to.
    variables = {"PATH": program.parent, "HOME": folder, "TMPDIR": folder, "MLFLOW_MODEL_CATALOG_URI": ""}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(command, port, folder, variables):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def mlflow(mlflow_endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("TFBERT_TRACKER_SECONDS", "600")
    monkeypatch.setattr(follower, "_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(follower, "_HURRIED_SECONDS", 600)
    with Proxy(mlflow_endpoint) as proxy:
        experiment = Experiment(mlflow_endpoint, proxy, uuid.uuid4().hex)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.endpoint.replace("://", f"://me:{PASSWORD}@"))
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", experiment.name)
        yield experiment
