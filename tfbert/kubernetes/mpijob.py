"""Builds an MPIJob. k8s/base/mpijob/mpijob.yaml is the same job, and gives the reasons for its fields."""

from collections.abc import Sequence
from typing import Any

from tfbert.errors import UserError
from tfbert.kubernetes.settings import ClusterSettings

MOUNT = "/data"
_USER = 1000
_SSH_PORT = 2222
_LAUNCHER_RETRIES = 3

Manifest = dict[str, Any]


def mpijob(job: ClusterSettings, command: Sequence[str], needs_volume: bool = True) -> Manifest:
    """The job that runs `command`, such as ["tfbert", "pretrain", ...], on every rank."""
    job = job.with_values(volume="tfbert") if needs_volume and not job.volume else job
    backoff = min(job.retries, _LAUNCHER_RETRIES) if job.launcher_retries is None else job.launcher_retries
    return {
        "apiVersion": "kubeflow.org/v2beta1",
        "kind": "MPIJob",
        "metadata": _stated(name=job.name or "tfbert", namespace=job.namespace),
        "spec": {
            "slotsPerWorker": job.ranks_per_worker,
            "sshAuthMountPath": "/home/tfbert/.ssh",
            "launcherCreationPolicy": "AtStartup" if job.min_workers else "WaitForWorkersReady",
            "runPolicy": {"backoffLimit": backoff, "cleanPodPolicy": "Running"},
            "mpiReplicaSpecs": {
                "Launcher": {"replicas": 1, "restartPolicy": "Never", "template": {"spec": _launcher(job, command)}},
                "Worker": {"replicas": job.workers, "restartPolicy": "OnFailure", "template": {"spec": _worker(job)}},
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
    environment |= ({"TFBERT_REQUIRE_GPU": "1"} if job.gpus else {}) | _pairs(job.env)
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
    container = _container(
        job,
        "worker",
        command=["tini", "--", "tfbert-worker"],
        startupProbe={"tcpSocket": {"port": _SSH_PORT}, "periodSeconds": 2, "failureThreshold": 60},
        resources={"limits": limits | ({"nvidia.com/gpu": str(job.gpus)} if job.gpus else {}) | _pairs(job.resource)},
    )
    tolerations = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}] if job.gpus else []
    tolerations += map(_toleration, job.toleration)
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
    return {name: value for name, value in fields.items() if value}


def _literal(text: str) -> str:
    """Kubernetes replaces $(NAME) in arguments and variables, and $$ with $."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{text!r} is not UTF-8, which is all that a manifest can hold.") from error
    return text.replace("$", "$$")
