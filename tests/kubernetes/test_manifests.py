import re

import pytest
import yaml

from tests.kubernetes.manifests import KUSTOMIZATIONS, container, kustomize, objections, printed
from tests.support import ROOT
from tfbert.cli.root import cli as tfbert

SAME_AS = {
    "base/mpijob": [],
    "overlays/bucket": ["--gpus", 4, "--service-account", "tfbert", "--resource", "ephemeral-storage=100Gi"],
    "overlays/pretrain-cpu": [],
    "overlays/pretrain-elastic": ["--workers", 4, "--min-workers", 1],
    "overlays/pretrain-gpu": ["--gpus", 4],
    "overlays/squad": ["--gpus", 4, "--workers", 1],
}


@pytest.mark.parametrize("folder", ["base/mpijob", *(name for name in KUSTOMIZATIONS if name.startswith("overlays"))])
def test_kustomize_and_the_command_give_the_same_job(cli, folder):
    job = yaml.safe_load(kustomize(folder))
    assert job == printed(cli, *SAME_AS[folder], "--", *container(job, "Launcher")["args"])
    assert not objections(job)


@pytest.mark.parametrize(
    ("path", "value", "rule"),
    [
        ("mpiReplicaSpecs.Launcher.replicas", 2, "launchers"),
        ("mpiReplicaSpecs.Worker.replicas", 0, "workers"),
        ("mpiReplicaSpecs.Worker.restartPolicy", "Always", "restartPolicy"),
        ("mpiReplicaSpecs.Worker.template.spec.containers", [], "containers"),
        ("runPolicy.cleanPodPolicy", "Always", "cleanPodPolicy"),
        ("runPolicy.backoffLimit", -1, "backoffLimit"),
        ("slotsPerWorker", -1, "slotsPerWorker"),
        ("sshAuthMountPath", "", "sshAuthMountPath"),
    ],
)
def test_each_of_the_operators_rules_can_object(cli, path, value, rule):
    job = printed(cli, "doctor")
    *parents, last = path.split(".")
    place = job["spec"]
    for key in parents:
        place = place[key]
    place[last] = value
    assert objections(job) == [rule]


def test_the_server_watches_the_export_of_the_squad_run():
    job = yaml.safe_load(kustomize("base/export"))["spec"]["template"]["spec"]
    (exporter,) = job["containers"]
    command, *arguments = exporter["args"]
    export = tfbert.commands[command].make_context(command, arguments).params
    assert container(yaml.safe_load(kustomize("overlays/squad")), "Launcher")["args"][-2:] == [
        "--output",
        export["model"],
    ]

    found = {document["kind"]: document["spec"] for document in yaml.safe_load_all(kustomize("base/serving"))}
    pod = found["Deployment"]["template"]
    (server,) = pod["spec"]["containers"]
    flags = dict(flag.split("=") for flag in server["args"])
    assert flags["--model_base_path"] == f"{server['volumeMounts'][0]['mountPath']}/{export['output']}"
    assert exporter["workingDir"] == exporter["volumeMounts"][0]["mountPath"]
    claims = {spec["volumes"][0]["persistentVolumeClaim"]["claimName"] for spec in (job, pod["spec"])}
    assert claims == {yaml.safe_load(kustomize("base/volume"))["metadata"]["name"]}

    ports = {port["name"]: str(port["containerPort"]) for port in server["ports"]}
    assert ports == {"grpc": flags["--port"], "http": flags["--rest_api_port"]}
    assert {port["targetPort"] for port in found["Service"]["ports"]} == ports.keys()
    assert found["Service"]["selector"].items() <= pod["metadata"]["labels"].items()
    for probe in ("startupProbe", "readinessProbe"):
        assert server[probe]["httpGet"] == {"path": f"/v1/models/{flags['--model_name']}/metadata", "port": "http"}


def test_the_build_context_holds_what_the_dockerfile_and_pip_read():
    kept = [ROOT / line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    copied = re.findall(r"k8s/image/\S+|constraints\.txt", (ROOT / "k8s/Dockerfile").read_text())
    for name in [*copied, "setup.cfg", "pyproject.toml", "README.md", "LICENSE", "tfbert/__init__.py"]:
        assert (ROOT / name).is_file()
        assert any((ROOT / name).is_relative_to(path) for path in kept), name
