"""Kills a job on two hosts with no folder in common, and wipes their disks. TFBERT_SOAK_KILLS=100 is the long form."""

import collections
import contextlib
import json
import random
import time

import pytest

from tests.faults.reference import KILLS
from tests.kubernetes.manifests import printed
from tests.kubernetes.pods import Cluster
from tests.storage.server import BUCKET, Proxy, client_of, environment_for
from tests.support import horovodrun

STEPS = 10 * KILLS
FLAGS = f"--steps {STEPS} --max-length 32 --total-batch-size 10 --num-buckets 2 --log-every 1 --checkpoint-every 2"
FLAGS += " --optimizer adamw --learning-rate 2e-3 --no-xla"


@pytest.mark.repeat
def test_a_run_that_is_killed_at_random_on_empty_disks_ends_with_the_same_bits(s3_endpoint, shallow, cli, tmp_path):
    horovodrun()
    client, draw, url = client_of(s3_endpoint), random.Random(0), f"s3://{BUCKET}/soak"
    named = {"--train": shallow.train, "--eval": shallow.held_out, "--vocab": shallow.vocab, "--model": shallow.config}
    for path in named.values():
        client.pipe_file(f"{url}/{path.name}", path.read_bytes())
    inputs = [word for flag, path in named.items() for word in (flag, f"{url}/{path.name}")]

    with contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path, stack)
        proxy = stack.enter_context(cluster.serve(lambda address: Proxy(s3_endpoint, address)))
        secret = environment_for(proxy.endpoint) | {"TFBERT_LEASE_SECONDS": "2"}

        @contextlib.contextmanager
        def attempt(run):
            job = printed(cli, "--cpus", 1, "--", "pretrain", *inputs, *FLAGS.split(), "--output", f"{url}/{run}")
            launcher = job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"][0]
            launcher["env"] += [{"name": name, "value": value} for name, value in secret.items()]
            cluster.submit(job)
            proxy.passed.clear()
            pods = [*cluster.start_workers(), cluster.start("launcher")]
            yield pods[-1]
            for pod in draw.sample(pods, len(pods)):
                pod.remove()

        def has_sent(step):
            return any(f"step-{n:08d}" in key for key in proxy.keys("PUT")[-40:] for n in range(step, step + 200))

        with attempt("unbroken") as launcher:
            launcher.wait_until(lambda: any("/.lease/" in key for key in proxy.keys("PUT")))
            began = time.monotonic()
            launcher.wait_until(lambda: has_sent(1))
            to_first_checkpoint = time.monotonic() - began
            assert launcher.wait() == 0, launcher.log

        moments = collections.Counter()
        for kill in range(KILLS):
            # Only the last, since the model may arrive before the kill does.
            moment = "finishing" if kill == KILLS - 1 else draw.choice(["starting", "training"])
            with attempt("killed") as launcher:
                if moment == "starting":  # It takes the lease, fetches, prepares or traces.
                    launcher.wait_until(lambda: any("/.lease/" in key for key in proxy.keys("PUT")))
                    time.sleep(draw.uniform(0, 0.8 * to_first_checkpoint))
                elif moment == "training":
                    launcher.wait_until(lambda step=5 * kill + 1: has_sent(step))
                    time.sleep(draw.uniform(0, 0.2))
                else:
                    launcher.wait_until(lambda: any("/killed/model/" in key for key in proxy.keys("PUT")))
                assert launcher.running, launcher.log
            moments[moment] += 1
        with attempt("killed") as launcher:
            assert launcher.wait() == 0, launcher.log
        print(f"{KILLS} kills: {dict(moments)}")

    def losses(run):
        lines = map(json.loads, client.cat_file(f"{url}/{run}/metrics.jsonl").splitlines())
        return [(line["step"], line["loss"]) for line in lines]

    for name in ("model/model.safetensors", "eval.json"):
        assert client.cat_file(f"{url}/killed/{name}") == client.cat_file(f"{url}/unbroken/{name}")
    assert losses("killed") == losses("unbroken")
    assert len(losses("killed")) == STEPS
