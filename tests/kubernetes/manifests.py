"""Renders manifests, and does with them what the MPI operator and the kubelet would."""

import copy
import re
import shutil
import subprocess

import pytest
import yaml

from tests.support import ROOT

KUSTOMIZATIONS = sorted(
    f"{path.parts[-2]}/{path.name}" for path in ROOT.glob("k8s/*/*/") if "components" not in path.parts[-2]
)
TRAIN = ["pretrain", "--model", "tiny", "--vocab", "vocab.txt", "--train", "corpus", "--output", "runs/mine"]
AWKWARD = [
    *("two words", " edges ", "", "it's", 'say "so"', "back\\slash\\", "a;b|c&d>e", "*", "~", "`id`", "{a,b}", "#"),
    *("$", "$HOME", "${HOME}", "$(HF_HOME)", "$$", "$$(HF_HOME)", "$(", "$é", "100%s"),
    *("line\nbreak\n", "a\n---\nb", "tab\t", "\r", "é中😀", "\x85\u2028\ufeff\x7f"),
    *("y", "N", "no", "null", "true", "1e-4", "0o17", "007", "0x1F", "1_000", "1:30", ".inf", "2001-01-01"),
    *("a: b", "a:", "- a", "[a]", "&a", "!a", "<<", "=", "A=b"),
    *("--no", "--log", "-h", "-", "--"),  # After a `--`, horovodrun would not look at the others.
]
# The last --text-field counts, but all must arrive.
AWKWARD_FLAGS = [word for value in AWKWARD for word in ("--text-field", value)]


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH: .ci/run installs them")


def kustomize(folder):
    need("kubectl")
    return subprocess.check_output(["kubectl", "kustomize", ROOT / "k8s" / folder], text=True, timeout=60)


def printed(cli, *arguments):
    outcome = cli("k8s", *arguments)
    assert outcome.code == 0, outcome.err
    return yaml.safe_load(outcome.out)


def pod_spec(job, role):
    return job["spec"]["mpiReplicaSpecs"][role]["template"]["spec"]


def container(job, role):
    return pod_spec(job, role)["containers"][0]


def as_started(container):
    """A container's arguments and variables after the kubelet has expanded $(NAME) and $$."""
    variables = {}

    def expand(text):
        return re.sub(
            r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]), text
        )

    for variable in container.get("env", []):
        variables[variable["name"]] = expand(variable["value"])
    return [expand(word) for word in container["command"] + container.get("args", [])], variables


def objections(job):
    """Why the operator would refuse a job that fits the CRD's schema."""
    spec = job["spec"]
    roles, policy = spec["mpiReplicaSpecs"], spec["runPolicy"]
    workers = roles["Worker"]["replicas"]
    last_host = f"{job['metadata']['name']}-worker-{max(workers, 1) - 1}"
    rules = {
        "name": re.fullmatch("[a-z][-a-z0-9]{,62}", last_host),
        "launchers": roles["Launcher"]["replicas"] == 1,
        "workers": workers > 0,
        "restartPolicy": all(role["restartPolicy"] in ("Never", "OnFailure") for role in roles.values()),
        "containers": all(pod_spec(job, role)["containers"] for role in roles),
        "cleanPodPolicy": policy["cleanPodPolicy"] in ("None", "Running", "All"),
        "backoffLimit": policy["backoffLimit"] >= 0,
        "slotsPerWorker": spec["slotsPerWorker"] >= 0,
        "sshAuthMountPath": spec["sshAuthMountPath"],
    }
    return [rule for rule, kept in rules.items() if not kept]


def children(job):
    """The Service, the launcher's Job and the last worker's Pod that the operator makes of a job."""
    name, roles = job["metadata"]["name"], job["spec"]["mpiReplicaSpecs"]
    worker = f"{name}-worker-{roles['Worker']['replicas'] - 1}"

    def pod(role, hostname):
        template = copy.deepcopy(roles[role]["template"])
        made = template["spec"]
        made["volumes"].append({"name": "ssh-auth", "secret": {"secretName": f"{name}-ssh"}})
        made["containers"][0]["volumeMounts"].append({"name": "ssh-auth", "mountPath": job["spec"]["sshAuthMountPath"]})
        made |= {"hostname": hostname, "subdomain": name, "restartPolicy": roles[role]["restartPolicy"]}
        return {"metadata": template.get("metadata", {}) | {"name": hostname}, "spec": made}

    launcher = {"template": pod("Launcher", f"{name}-launcher")}
    return [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"clusterIP": "None"}},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"{name}-launcher"}, "spec": launcher},
        {"apiVersion": "v1", "kind": "Pod", **pod("Worker", worker)},
    ]
