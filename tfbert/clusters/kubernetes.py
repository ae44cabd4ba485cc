"""Jobs for the Kubeflow MPI operator: their settings, their manifest, and YAML that kubectl reads as it was meant.

k8s/base/mpijob/mpijob.yaml is the same job, and gives the reasons for its fields.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml

from tfbert.config import Settings, flag, option
from tfbert.errors import UserError

_LONGEST_LABEL = 63
_WORD = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DOMAIN = rf"{_WORD}(\.{_WORD})*"
_LABEL_VALUE = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"((?=[^/]{{,253}}/){_DOMAIN}/)?{_LABEL_VALUE}"
_LABEL = (
    rf"{_LABEL_KEY}=({_LABEL_VALUE})?",
    "KEY=VALUE, such as example.com/team=search, with names of at most 63 letters, digits and inner - . or _",
)
_OPERATORS_LABELS = "training.kubeflow.org/"
_LOWER = "lower-case letters, digits and inner dashes"
_OBJECT = (rf"(?=.{{,253}}$){_DOMAIN}", f"at most 253 {_LOWER} or dots")
_SIZE = (r"[1-9]\d*(\.\d+)?[MGT]i?", "a size such as 16Gi or 512Mi")
_FORMS = {
    # The operator names a Service after the job, and that cannot start with a digit.
    "name": (rf"(?=[a-z]){_WORD}", f"{_LOWER}, with a letter first"),
    "namespace": (rf"(?=.{{,63}}$){_WORD}", f"at most 63 {_LOWER}"),
    "image": (r"\w[-\w./:@]*", "an image's name, such as my-team/tfbert:cpu"),
    "volume": _OBJECT,
    "secret": _OBJECT,
    "pull_secret": _OBJECT,
    "memory": _SIZE,
    "shared_memory": _SIZE,
    "env": (r"[A-Za-z_]\w*=.*", "NAME=VALUE"),
    "node_selector": _LABEL,
    "label": _LABEL,
    "service_account": _OBJECT,
    "toleration": (
        rf"{_LABEL_KEY}(=({_LABEL_VALUE})?)?(:(NoSchedule|PreferNoSchedule|NoExecute))?",
        "a taint, as KEY or KEY=VALUE, perhaps with :NoSchedule, :PreferNoSchedule or :NoExecute",
    ),
    "resource": (
        rf"{_DOMAIN}/{_LABEL_VALUE}=[1-9]\d*|(ephemeral-storage|hugepages-\d+[KMG]i)={_SIZE[0]}",
        "a device and its count, such as rdma/hca=1, or a size, such as ephemeral-storage=100Gi",
    ),
}
_INT32 = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClusterSettings(Settings):
    """What a job asks of the cluster, checked by the rules of Kubernetes and of the MPI operator."""

    name: str | None = option(None, "The job's name.  [default: tfbert- and the run folder's name]")
    namespace: str | None = option(None, "The job's namespace.  [default: kubectl's]")
    label: Sequence[str] = option((), "A label for the job and its pods.", metavar="KEY=VALUE")
    image: str | None = option(None, "Built from k8s/Dockerfile.  [default: tfbert:cpu; tfbert:cuda with --gpus]")
    workers: int = option(2, "Worker pods.", minimum=1, maximum=_INT32)
    min_workers: int | None = option(None, "Makes the job elastic: it trains while so many pods are up.", minimum=1)
    gpus: int = option(0, "GPUs of a worker, each with one rank.", minimum=0, maximum=_INT32)
    slots: int | None = option(None, "Ranks of a worker without GPUs.  [default: 1]", minimum=1, maximum=_INT32)
    cpus: int | None = option(None, "Cores of a worker.  [default: 4 for each rank]", minimum=1)
    memory: str | None = option(None, "Memory of a worker.  [default: 16Gi for each rank]", metavar="SIZE")
    shared_memory: str = option("2Gi", "The part of it that /dev/shm may take.", metavar="SIZE")
    volume: str | None = option(
        None,
        "The ReadWriteMany claim to mount at /data.  [default: tfbert; none if all paths are URLs]",
        metavar="CLAIM",
    )
    retries: int = option(20, "How often a job resumes after it has lost a worker.", minimum=0, maximum=_INT32)
    launcher_retries: int | None = option(
        None,
        "How often the launcher's pod is started again, after any failure.  [default: 3, or fewer --retries]",
        minimum=0,
        maximum=_INT32,
    )
    grace_seconds: int = option(120, "A pod's time to finish a step and save, when it must go.", minimum=1)
    env: Sequence[str] = option((), "An environment variable for all ranks.", metavar="NAME=VALUE")
    secret: Sequence[str] = option((), "A Secret whose keys become environment variables.", metavar="NAME")
    pull_secret: Sequence[str] = option((), "A Secret with which to pull the image.", metavar="NAME")
    node_selector: Sequence[str] = option((), "A label that the workers' nodes must have.", metavar="KEY=VALUE")
    service_account: str | None = option(
        None, "The pods' account, through which they may reach a bucket.", metavar="NAME"
    )
    toleration: Sequence[str] = option((), "A taint that the workers tolerate.", metavar="KEY[=VALUE][:EFFECT]")
    resource: Sequence[str] = option((), "More that a worker needs, such as rdma/hca=1.", metavar="NAME=AMOUNT")

    def __post_init__(self) -> None:
        super().__post_init__()
        for field, (pattern, form) in _FORMS.items():
            given = getattr(self, field)
            for value in [given] if isinstance(given, str) else given or ():
                if not re.fullmatch(pattern, value, re.ASCII | re.DOTALL):
                    raise UserError(f"{flag(field)} must be {form}, not {value!r}.")
        if self.name and len(self.name) > self.longest_name:
            raise UserError(
                f"--name can have at most {self.longest_name} characters, not {len(self.name)}: "
                f"the host name {self.name}-worker-{self.workers - 1} must fit in {_LONGEST_LABEL}."
            )
        if any(label.startswith(_OPERATORS_LABELS) for label in self.label):
            raise UserError(f"The operator sets the labels of {_OPERATORS_LABELS} itself. Give --label another key.")
        if self.min_workers and self.min_workers > self.workers:
            raise UserError(f"--min-workers {self.min_workers} is more than --workers {self.workers}.")
        if any(resource.startswith("nvidia.com/gpu=") for resource in self.resource):
            raise UserError("Give GPUs with --gpus, which also starts a rank for each.")
        if self.gpus and self.slots not in (None, self.gpus):
            raise UserError("A worker with --gpus runs one rank on each: leave out --slots.")

    @property
    def ranks_per_worker(self) -> int:
        return self.gpus or self.slots or 1

    @property
    def longest_name(self) -> int:
        return _LONGEST_LABEL - len(f"-worker-{self.workers - 1}")


def name_for(folder: str, longest: int) -> str:
    """A valid name that tells which run folder a job belongs to."""
    words = re.findall("[a-z0-9]+", PurePosixPath(folder).name.lower())
    return "-".join(["tfbert", *words])[:longest].rstrip("-")


MOUNT = "/data"
_USER = 1000
_SSH_PORT = 2222
_LAUNCHER_RETRIES = 3

Manifest = dict[str, Any]


def mpijob(job: ClusterSettings, command: Sequence[str], needs_volume: bool = True) -> Manifest:
    """The job that runs `command`, such as ["tfbert", "pretrain", ...], on every rank."""
    if needs_volume and not job.volume:
        job = dataclasses.replace(job, volume="tfbert")
    backoff = min(job.retries, _LAUNCHER_RETRIES) if job.launcher_retries is None else job.launcher_retries
    of_pods = _stated(labels=_pairs(job.label))
    launcher = _stated(metadata=of_pods, spec=_launcher(job, command))
    worker = _stated(metadata=of_pods, spec=_worker(job))
    return {
        "apiVersion": "kubeflow.org/v2beta1",
        "kind": "MPIJob",
        "metadata": _stated(name=job.name or "tfbert", namespace=job.namespace, labels=_pairs(job.label)),
        "spec": {
            "slotsPerWorker": job.ranks_per_worker,
            "sshAuthMountPath": "/home/tfbert/.ssh",
            "launcherCreationPolicy": "AtStartup" if job.min_workers else "WaitForWorkersReady",
            "runPolicy": {"backoffLimit": backoff, "cleanPodPolicy": "Running"},
            "mpiReplicaSpecs": {
                "Launcher": {"replicas": 1, "restartPolicy": "Never", "template": launcher},
                "Worker": {"replicas": job.workers, "restartPolicy": "OnFailure", "template": worker},
            },
        },
    }


def _launcher(job: ClusterSettings, command: Sequence[str]) -> Manifest:
    environment = {
        "TFBERT_CACHE": f"{MOUNT}/cache/tfbert",
        "HF_HOME": f"{MOUNT}/cache/huggingface",
        "TF_NUM_INTRAOP_THREADS": str(max(_cpus(job) // job.ranks_per_worker, 1)),
        "TFBERT_RETRIES": str(job.retries),
    }
    if job.gpus:
        environment["TFBERT_REQUIRE_GPU"] = "1"
    environment |= _pairs(job.env)
    elastic = ["--min-workers", str(job.min_workers)] if job.min_workers else []
    container = _container(
        job,
        "launcher",
        command=["tini", "--", "tfbert-launcher", *elastic],
        args=[_literal(argument) for argument in command],
        env=[{"name": name, "value": _literal(value)} for name, value in environment.items()],
        envFrom=[{"secretRef": {"name": name}} for name in job.secret],
        resources={"requests": {"cpu": "500m", "memory": "2Gi"}, "limits": {"cpu": "2", "memory": "8Gi"}},
    )
    return _pod(job, container)


def _worker(job: ClusterSettings) -> Manifest:
    limits = {"cpu": str(_cpus(job)), "memory": job.memory or f"{16 * job.ranks_per_worker}Gi"}
    tolerations = [_toleration(taint) for taint in job.toleration]
    if job.gpus:
        limits["nvidia.com/gpu"] = str(job.gpus)
        tolerations.insert(0, _toleration("nvidia.com/gpu:NoSchedule"))
    container = _container(
        job,
        "worker",
        command=["tini", "--", "tfbert-worker"],
        startupProbe={"tcpSocket": {"port": _SSH_PORT}, "periodSeconds": 2, "failureThreshold": 60},
        resources={"limits": limits | _pairs(job.resource)},
    )
    pod = _pod(job, container, nodeSelector=_pairs(job.node_selector), tolerations=tolerations)
    container["volumeMounts"].append({"name": "shared-memory", "mountPath": "/dev/shm"})
    pod["volumes"].append({"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": job.shared_memory}})
    return pod


def _toleration(taint: str) -> Manifest:
    key_and_value, _, effect = taint.partition(":")
    key, equals, value = key_and_value.partition("=")
    return _stated(key=key, operator="Equal" if equals else "Exists", value=value, effect=effect)


def _container(job: ClusterSettings, name: str, **own: Any) -> Manifest:
    return {
        "name": name,
        "image": job.image or ("tfbert:cuda" if job.gpus else "tfbert:cpu"),
        **_stated(**own),
        "workingDir": MOUNT,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "data", "mountPath": MOUNT}],
    }


def _pod(job: ClusterSettings, container: Manifest, **own: Any) -> Manifest:
    data: Manifest = {"persistentVolumeClaim": {"claimName": job.volume}} if job.volume else {"emptyDir": {}}
    return {
        "containers": [container],
        **_stated(
            **own, serviceAccountName=job.service_account, imagePullSecrets=[{"name": name} for name in job.pull_secret]
        ),
        "terminationGracePeriodSeconds": job.grace_seconds,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "volumes": [{"name": "data", **data}],
    }


def _cpus(job: ClusterSettings) -> int:
    return job.cpus or 4 * job.ranks_per_worker


def _pairs(assignments: Sequence[str]) -> dict[str, str]:
    return dict(assignment.split("=", 1) for assignment in assignments)


def _stated(**fields: Any) -> Manifest:
    """The fields that are not empty."""
    return {name: value for name, value in fields.items() if value}


def _literal(text: str) -> str:
    """The text with each $ doubled, since Kubernetes replaces $(NAME) in arguments and variables."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{text!r} is not UTF-8, which is all that a manifest can hold.") from error
    return text.replace("$", "$$")


# kubectl takes `1e-4`, `0o17` and `y` for numbers and booleans, where PyYAML sees text that needs no quotes.
_PLAIN = re.compile(r"(--)?[A-Za-z/][A-Za-z0-9_./:-]+")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN.fullmatch(text) else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(manifest: dict[str, Any]) -> str:
    """The manifest as one YAML document, in ASCII, so that it passes through any terminal's encoding."""
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, width=math.inf)
