"""Manifests go to a real API server on loopback, which has the MPI operator's CRD but no controllers."""

import contextlib
import json
import socket
import subprocess

import pytest
import yaml

from tests.jobs import wait_until
from tests.kubernetes import manifests
from tests.kubernetes.manifests import AWKWARD_FLAGS, KUSTOMIZATIONS, TRAIN, kustomize, need
from tests.support import Outcome

pytestmark = pytest.mark.cluster


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(command, folder):
    with (
        open(folder / f"{command.split()[0]}.log", "w") as log,
        subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def kubectl(real_data, tmp_path_factory):
    need("etcd", "kube-apiserver", "kubectl", "openssl")
    if not (crd := real_data / "k8s/kubeflow.org_mpijobs.yaml").is_file():
        pytest.skip(f"needs the MPI operator's CRD at {crd}")
    folder = tmp_path_factory.mktemp("api-server")
    store, peer, port = free_ports(3)
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text("for-tests,tester,1,system:masters\n")
    (folder / "kubeconfig").touch()

    def run(*arguments, given=None):
        connection = f"--kubeconfig kubeconfig --cache-dir cache --server https://127.0.0.1:{port} --token for-tests"
        command = ["kubectl", *connection.split(), "--insecure-skip-tls-verify", *arguments]
        done = subprocess.run(command, input=given, cwd=folder, capture_output=True, text=True, timeout=120)
        return Outcome(done.returncode, done.stdout, done.stderr)

    etcd = (
        f"etcd --data-dir etcd --listen-client-urls http://127.0.0.1:{store} "
        f"--advertise-client-urls http://127.0.0.1:{store} --listen-peer-urls http://127.0.0.1:{peer}"
    )
    api_server = (
        f"kube-apiserver --etcd-servers http://127.0.0.1:{store} --bind-address 127.0.0.1 --secure-port {port} "
        "--advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir certificates "
        "--token-auth-file tokens --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 "
        "--service-account-issuer tests --service-account-key-file key --service-account-signing-key-file key"
    )
    with running(etcd, folder), running(api_server, folder) as server:
        wait_until(lambda: server.poll() is not None or run("get", "namespace", "default").code == 0, pause=0.5)
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()
        for arguments in (
            ["apply", "--server-side", "-f", crd],
            ["create", "serviceaccount", "default"],
            ["create", "serviceaccount", "tfbert"],
            [
                "label",
                "namespace",
                "default",
                *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")),
            ],
        ):
            outcome = run(*arguments)
            assert outcome.code == 0, outcome.err
        wait_until(lambda: run("get", "mpijobs").code == 0, pause=0.5)
        yield run


def dry_run(kubectl, text):
    return kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-o", "json", "-f", "-", given=text)


def accepted(kubectl, text):
    """What the server made of a manifest. The CRD does not check a job's pods, so those are sent too."""
    outcome = dry_run(kubectl, text)
    assert outcome.code == 0, outcome.err
    stored = json.loads(outcome.out)
    if stored["kind"] == "MPIJob":
        accepted(kubectl, json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests.children(stored)}))
        assert not manifests.objections(stored)
    return stored


@pytest.mark.parametrize("folder", KUSTOMIZATIONS)
def test_every_manifest_is_accepted_under_restricted_pod_security(kubectl, folder):
    accepted(kubectl, kustomize(folder))


@pytest.mark.parametrize(
    "flags",
    [
        "--name y --env N=1e3 --volume 1e3 --node-selector n=0o17",
        f"--name {'a' * 53} --workers 100 --min-workers 2 --gpus 8 --memory 1.5Ti",
        "--namespace default --slots 3 --cpus 2 --secret a.b --pull-secret c --node-selector example.com/pool=",
        "--service-account tfbert --toleration a --toleration b=1:NoExecute --toleration c= --resource rdma/hca=1",
        "--label azure.workload.identity/use=true --label kueue.x-k8s.io/queue-name=1e3 --label y=",
    ],
)
def test_kubectl_reads_what_the_command_meant(kubectl, cli, flags):
    text = cli("k8s", *flags.split(), "--", *TRAIN, *AWKWARD_FLAGS).out
    stored, meant = accepted(kubectl, text), yaml.safe_load(text)
    assert stored["metadata"]["name"] == meant["metadata"]["name"]
    assert stored["spec"]["mpiReplicaSpecs"] == meant["spec"]["mpiReplicaSpecs"]
    assert manifests.as_started(manifests.container(stored, "Launcher"))[0][-len(AWKWARD_FLAGS) :] == AWKWARD_FLAGS


def test_labels_are_refused_as_by_the_server(kubectl, cli):
    domain = ".".join(["a" * 63] * 4)
    keys = ["A_b.c-1", "a" * 63, "a" * 64, "a-", "_a", "é", "", "/a", "a/", "a/b/c", "Big.com/a", "a_b.com/a"]
    keys += [f"{domain[:253]}/{'a' * 63}", f"{domain[:254]}/a"]
    values = ["", "A_b.c-1", "a" * 63, "a" * 64, "a.", "a/b", "a=b", "a b", "a\n", "é"]
    job = manifests.printed(cli, *TRAIN)
    for key, value in [*((key, "a") for key in keys), *(("a", value) for value in values)]:
        job["metadata"]["labels"] = {key: value}
        is_valid = dry_run(kubectl, json.dumps(job)).code == 0
        assert cli("k8s", "--label", f"{key}={value}", *TRAIN).code == (0 if is_valid else 2), (key, value)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("slotsPerWorker", "slotsPerWorkers", "unknown field"),
        ("mountPath: /dev/shm", "mountPath: /data", "/data"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        ("name: tfbert-doctor", "name: 1st", "DNS-1035"),
    ],
)
def test_a_spoilt_manifest_is_not(kubectl, right, wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        accepted(kubectl, kustomize("base/mpijob").replace(right, wrong))
