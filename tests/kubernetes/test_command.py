import pytest

from tests.kubernetes.manifests import AWKWARD_FLAGS, TRAIN, as_started, container, objections, pod_spec, printed
from tests.support import python

IN_BUCKET = ["pretrain", "--model", "tiny", "--vocab", "s3://b/vocab.txt", "--train", "gs://b/*.txt"]
IN_BUCKET += ["--output", "az://b/runs/mine"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (TRAIN, "tfbert-mine"),
        ([*TRAIN, "--train", "a.txt", "b.txt", "--output", "/data/Runs/BERT_v1.2/"], "tfbert-bert-v1-2"),
        ([*TRAIN, "--output", "模型"], "tfbert"),
        ([*TRAIN, "--output", "a-" * 40], "tfbert" + "-a" * 24),
        (["finetune", "qa", "--config", "squad1", "--train", "t.json", "--output", "qa"], "tfbert-qa"),
        (["finetune", "classify", "--init-from", "runs/a", "--train", "t.csv", "--output", "c"], "tfbert-c"),
        (["finetune", "tag", "--init-from", "runs/a", "--train", "t.conll", "--output", "t"], "tfbert-t"),
        (["evaluate", "runs/a", "--eval", "held-out.txt"], "tfbert-evaluate"),
        (["doctor", "--self-test"], "tfbert-doctor"),
    ],
)
def test_a_command_becomes_a_job_without_its_files(cli, command, name):
    job = printed(cli, "--", *command)
    assert job == printed(cli, "--", "tfbert", *command) == printed(cli, *command)
    assert container(job, "Launcher")["args"] == ["tfbert", *command]
    assert job["metadata"] == {"name": name}
    assert not objections(job)


def test_arguments_and_variables_outlast_the_kubelets_expansion(cli):
    job = printed(cli, "--env", "NOTE=$(HF_HOME) $$ a=b", "--env", "HF_HOME=/data/hub", "--", *TRAIN, *AWKWARD_FLAGS)
    command, variables = as_started(container(job, "Launcher"))
    assert command[3:] == ["tfbert", *TRAIN, *AWKWARD_FLAGS]
    assert (variables["NOTE"], variables["HF_HOME"]) == ("$(HF_HOME) $$ a=b", "/data/hub")
    assert len(container(job, "Launcher")["env"]) == len(variables)


def test_flags_shape_the_job(cli):
    flags = (
        "--name big --namespace team --image team/tfbert:1 --workers 3 --slots 2 --cpus 12 --memory 40Gi "
        "--shared-memory 512Mi --volume disk --retries 0 --grace-seconds 600 --secret hub --pull-secret pull "
        "--node-selector example.com/pool=spot"
    )
    job = printed(cli, *flags.split(), "--", *TRAIN)
    assert job["metadata"] == {"name": "big", "namespace": "team"}
    assert (job["spec"]["slotsPerWorker"], job["spec"]["mpiReplicaSpecs"]["Worker"]["replicas"]) == (2, 3)
    assert job["spec"]["runPolicy"]["backoffLimit"] == 0
    for role in ("Launcher", "Worker"):
        assert container(job, role)["image"] == "team/tfbert:1"
        assert pod_spec(job, role)["imagePullSecrets"] == [{"name": "pull"}]
        assert pod_spec(job, role)["terminationGracePeriodSeconds"] == 600
        assert pod_spec(job, role)["volumes"][0]["persistentVolumeClaim"] == {"claimName": "disk"}
    assert container(job, "Worker")["resources"] == {"limits": {"cpu": "12", "memory": "40Gi"}}
    assert pod_spec(job, "Worker")["nodeSelector"] == {"example.com/pool": "spot"}
    assert pod_spec(job, "Worker")["volumes"][1]["emptyDir"]["sizeLimit"] == "512Mi"
    assert container(job, "Launcher")["envFrom"] == [{"secretRef": {"name": "hub"}}]
    assert as_started(container(job, "Launcher"))[1]["TF_NUM_INTRAOP_THREADS"] == "6"


@pytest.mark.parametrize(
    ("arguments", "claim"),
    [
        (IN_BUCKET, None),
        ([*IN_BUCKET, "--config", "small-from-scratch"], None),
        (["finetune", "qa", "--init-from", "team/bert", "--train", "s3://b/t.json", "--output", "s3://b/qa"], None),
        (["evaluate", "s3://b/run", "--eval", "s3://b/t.csv", "--mistakes", "s3://b/m.csv"], None),
        (["pretrain", "--config", "s3://b/all.yaml", "--output", "s3://b/run"], None),
        (["pretrain", "--config", "s3://b/all.yaml"], "tfbert"),
        ([*IN_BUCKET, "--output", "glue"], "tfbert"),
        (["doctor", "--self-test", "--output", "s3://b/runs"], None),
        (["--volume", "disk", *IN_BUCKET], "disk"),
        ([*IN_BUCKET, "--eval", "held-out.txt"], "tfbert"),
        ([*IN_BUCKET, "--model", "shape.json"], "tfbert"),
        (["evaluate", "/data/run", "--eval", "s3://b/t.csv"], "tfbert"),
        (["doctor"], "tfbert"),
    ],
)
def test_a_job_has_a_volume_only_if_a_path_needs_one(cli, arguments, claim):
    job = printed(cli, *arguments)
    expected = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    for role in ("Launcher", "Worker"):
        assert pod_spec(job, role)["volumes"][0] == {"name": "data", **expected}


def test_an_account_tolerations_and_devices(cli):
    flags = (
        "--gpus 1 --service-account trainer --toleration spot --toleration example.com/pool=a:NoExecute "
        "--resource rdma/hca=2 --resource hugepages-2Mi=1Gi --retries 50 --launcher-retries 7"
    )
    job = printed(cli, *flags.split(), "--", *IN_BUCKET)
    assert [pod_spec(job, role)["serviceAccountName"] for role in ("Launcher", "Worker")] == ["trainer"] * 2
    assert pod_spec(job, "Worker")["tolerations"][1:] == [
        {"key": "spot", "operator": "Exists"},
        {"key": "example.com/pool", "operator": "Equal", "value": "a", "effect": "NoExecute"},
    ]
    assert container(job, "Worker")["resources"]["limits"].items() > {"rdma/hca": "2", "hugepages-2Mi": "1Gi"}.items()
    assert job["spec"]["runPolicy"]["backoffLimit"] == 7
    assert as_started(container(job, "Launcher"))[1]["TFBERT_RETRIES"] == "50"


def test_labels_are_on_the_job_and_on_its_pods(cli):
    labels = {"kueue.x-k8s.io/queue-name": "team-a", "azure.workload.identity/use": "true", "n": "1", "bare": ""}
    job = printed(cli, *(f"--label={key}={value}" for key, value in labels.items()), "--", *TRAIN)
    pods = [role["template"] for role in job["spec"]["mpiReplicaSpecs"].values()]
    assert [made["metadata"]["labels"] for made in (job, *pods)] == [labels] * 3


@pytest.mark.parametrize(
    ("name", "workers", "valid"),
    [
        *[("a" * 54, 10, True), ("a" * 55, 10, False), ("a" * 54, 11, False), ("a" * 53, 11, True), ("a-1", 1, True)],
        *[(name, 2, False) for name in ("Bert", "my_job", "v1.2", "1st", "-a", "é", "a\n", "")],
    ],
)
def test_names_are_refused_as_by_the_operator(cli, name, workers, valid):
    job = printed(cli, "--workers", workers, "--", *TRAIN)
    job["metadata"]["name"] = name
    assert objections(job) == ([] if valid else ["name"])
    if valid:
        assert printed(cli, "--name", name, "--workers", workers, "--", *TRAIN) == job
    else:
        cli("k8s", "--name", name, "--workers", workers, "--", *TRAIN).assert_refused("--name")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], ["COMMAND"]),
        (["--", "tfbert"], ["pretrain, finetune"]),
        (["--", "pretrian"], ["Did you mean 'pretrain'"]),
        (["--", "horovodrun", "-np", "2", "tfbert", *TRAIN], ["'horovodrun'"]),
        (["--", "finetune", "--train", "a"], ["qa, rerank, classify, tag"]),
        (["--", *TRAIN, "--lerning-rate", "1"], ["--lerning-rate", "--learning-rate"]),
        (["--", *TRAIN, "--config", "mine.yaml", "--steps", "many"], ["--steps", "many"]),
        (["--", *TRAIN, "--steps", "0"], ["--steps", "at least 1"]),
        (["--", *TRAIN, "--mask-prob", "2"], ["--mask-prob"]),
        (["--", *TRAIN, "--config", "squad1"], ["squad1.yaml", "overlap"]),
        (["--", *TRAIN[:-2]], ["--output"]),
        (["--", *TRAIN, "--help"], ["--help"]),
        (["--", *TRAIN, "--workers", "2"], ["--workers", "before"]),
        (["--", *TRAIN, "--config", "mine.yaml", "--workers", "2"], ["--workers", "before"]),
        (["--", *TRAIN, "--comm-backend", "tensorflow"], ["--comm-backend"]),
        (["--", *TRAIN, "--output", "/home/me/run"], ["/home/me/run", "/data"]),
        (["--", *TRAIN, "--output", "../database"], ["/database", "lost"]),
        (["--", *TRAIN, "--train", "caf\udce9"], ["UTF-8"]),
        (["--min-workers", "1", "--", "doctor"], ["elastic"]),
        (["--min-workers", "3", *TRAIN], ["--min-workers 3", "--workers 2"]),
        (["--gpus", "2", "--slots", "4", *TRAIN], ["--slots"]),
        (["--workers", "0", *TRAIN], ["--workers"]),
        (["--name", "a-", *TRAIN], ["--name"]),
        (["--namespace", "a.b", *TRAIN], ["--namespace"]),
        (["--image", "my image", *TRAIN], ["--image"]),
        (["--volume", "/data", *TRAIN], ["--volume"]),
        (["--memory", "16GB", *TRAIN], ["16Gi"]),
        (["--memory", "16", *TRAIN], ["16Gi"]),
        (["--toleration", "spot:Never", *TRAIN], ["NoSchedule"]),
        (["--resource", "rdma=1", *TRAIN], ["rdma/hca=1"]),
        (["--resource", "nvidia.com/gpu=1", *TRAIN], ["--gpus"]),
        (["--service-account", "My_account", *TRAIN], ["--service-account"]),
        (["--env", "AWS_SECRET_ACCESS_KEY=hush", *IN_BUCKET], ["--secret"]),
        (["--env", 'FSSPEC_S3={"secret": "hush"}', *TRAIN], ["--secret"]),
        ([*IN_BUCKET, "--train", "s3://me:hush@b/texts"], ["password"]),
        ([*IN_BUCKET, "--train", "hdfs://b/texts"], ["hdfs://"]),
        (["--env", "TOKEN", *TRAIN], ["NAME=VALUE"]),
        (["--env", "HF_TOKEN=hush", *TRAIN], ["credential", "--secret"]),
        (["--env", "MLFLOW_TRACKING_PASSWORD=hush", *TRAIN], ["credential", "--secret"]),
        (["--env", "MLFLOW_TRACKING_URI=http://me:hush@mlflow", *TRAIN], ["credential", "--secret"]),
        (["--node-selector", "pool=a b", *TRAIN], ["KEY=VALUE"]),
        (["--label", "team", *TRAIN], ["--label", "KEY=VALUE"]),
        (["--label", "training.kubeflow.org/job-role=worker", *TRAIN], ["operator"]),
    ],
)
def test_mistakes_are_refused_before_anything_is_printed(cli, arguments, words):
    outcome = cli("k8s", *arguments)
    outcome.assert_refused(*words)
    assert not outcome.out
    assert "Warning" not in outcome.err
    assert "hush" not in outcome.err


def test_a_config_is_the_pods_file_and_not_this_machines(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("no-such-flag: 1")
    outcome = cli("k8s", "--", "pretrain", "--config", "mine.yaml")
    assert outcome.code == 0
    assert "/data/mine.yaml" in outcome.err


def test_it_needs_no_tensorflow_and_no_unicode_terminal():
    arguments = ["-X", "importtime", "-m", "tfbert", "k8s", *TRAIN, "--train", "中"]
    outcome = python(*arguments, environment={"PYTHONIOENCODING": "ascii"})
    assert outcome.code == 0, outcome.err
    assert "tfbert.clusters.kubernetes" in outcome.err
    assert "tensorflow" not in outcome.err.split()
