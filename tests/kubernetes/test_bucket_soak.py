"""Kills a job on two hosts with no folder in common, and wipes their disks. TFBERT_SOAK_KILLS=100 is the long form."""

import contextlib
import json
import os
import random
import time

import pytest

from tests.faults.reference import STEPS, command_for, train_unbroken
from tests.kubernetes.manifests import container, printed
from tests.kubernetes.pods import Cluster
from tests.storage.server import BUCKET, Proxy, client_of, environment_for
from tests.support import Toy, read_metrics

KILLS = int(os.environ.get("TFBERT_SOAK_KILLS", 2))


@pytest.mark.cluster
def test_a_run_that_is_killed_at_random_on_empty_disks_ends_with_the_same_bits(
    s3_endpoint, shallow, made_once, cli, tmp_path
):
    unbroken = made_once("unbroken", lambda run: train_unbroken(shallow, run))
    client = client_of(s3_endpoint)
    draw = random.Random(0)
    url = f"s3://{BUCKET}/soak"
    for path in shallow:
        client.pipe_file(f"{url}/{path.name}", path.read_bytes())
    command = command_for(Toy(*(f"{url}/{path.name}" for path in shallow)))
    job = printed(cli, "--cpus", 1, "--", *command, "--checkpoint-every", 2, "--output", f"{url}/run")

    with contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path, stack)
        proxy = stack.enter_context(cluster.serve(lambda address: Proxy(s3_endpoint, address)))
        secret = environment_for(proxy.endpoint) | {"TFBERT_LEASE_SECONDS": "2"}
        container(job, "Launcher")["env"] += [{"name": name, "value": value} for name, value in secret.items()]

        @contextlib.contextmanager
        def attempt():
            cluster.submit(job)
            proxy.passed.clear()
            pods = [*cluster.start_workers(), cluster.start("launcher")]
            yield pods[-1]
            for pod in draw.sample(pods, len(pods)):
                pod.remove()

        def wait_for_upload(launcher, *parts):
            launcher.wait_until(lambda: any(part in key for key in proxy.keys("PUT")[-40:] for part in parts))

        for kill in range(KILLS):
            with attempt() as launcher:
                wait_for_upload(launcher, "/.lease/")
                if kill == KILLS - 1:  # Only the last, since the model may arrive before the kill does.
                    wait_for_upload(launcher, "/run/model/")
                elif kill % 2:  # It fetches, prepares or traces.
                    time.sleep(draw.uniform(0, 2))
                else:
                    first = 1 + kill * (STEPS - 20) // KILLS
                    wait_for_upload(launcher, *(f"step-{step:08d}" for step in range(first, STEPS + 1)))
                    time.sleep(draw.uniform(0, 0.2))
                assert launcher.running, launcher.log
        with attempt() as launcher:
            assert launcher.wait() == 0, launcher.log

    for name in ("model/model.safetensors", "eval.json"):
        assert client.cat_file(f"{url}/run/{name}") == (unbroken / name).read_bytes()
    lines = [json.loads(line) for line in client.cat_file(f"{url}/run/metrics.jsonl").splitlines()]
    expected = [(line["step"], line["loss"]) for line in read_metrics(unbroken)]
    assert [(line["step"], line["loss"]) for line in lines] == expected
