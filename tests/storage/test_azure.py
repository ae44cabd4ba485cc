"""az://, against Azurite."""

import asyncio
import base64
import gc
import gzip
import os
from concurrent.futures import ThreadPoolExecutor

import adlfs
import fsspec.asyn
import pytest
import tensorflow as tf

from tests.jobs import EAGERLY, Job, wait_until
from tests.storage import test_requests
from tests.storage.conftest import Place
from tests.storage.server import BUCKET, Proxy, free_ports, installed, serving
from tests.storage.test_runs import FLAGS, assert_same_run, on_a_disk  # noqa: F401
from tfbert.errors import TfbertError, UserError
from tfbert.storage import Bucket, find_files
from tfbert.storage.lease import Lease

ACCOUNT, KEY = "devstoreaccount1", base64.b64encode(b"key-of-the-tests").decode()


def connection_string(endpoint, key=KEY):
    """With one, the SDK looks nowhere else, for a server or for keys."""
    return f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}/{ACCOUNT}"


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    """Its endpoint, and a client."""
    program, [port] = installed("azurite/bin/azurite-blob"), free_ports(1)
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--silent"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck"]
    variables = {"PATH": program.parent, "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with serving(command, port, tmp_path_factory.mktemp("azurite"), variables), pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        endpoint = f"http://127.0.0.1:{port}"
        client = adlfs.AzureBlobFileSystem(connection_string=connection_string(endpoint), use_listings_cache=False)
        client.mkdir(BUCKET)
        yield endpoint, client


@pytest.fixture
def azure(azurite, tmp_path, monkeypatch):
    endpoint, client = azurite
    with Proxy(endpoint) as proxy:
        for name in [name for name in os.environ if name.startswith(("AZURE_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(proxy.endpoint))
        monkeypatch.setenv("AZURE_STORAGE_ANON", "true")  # Without that string, it would ask for a machine's identity.
        monkeypatch.setenv("TFBERT_CACHE", str(tmp_path / "disk"))
        monkeypatch.setenv("TFBERT_LEASE_SECONDS", "4")
        adlfs.AzureBlobFileSystem.clear_instance_cache()
        yield Place("az", client, proxy, tmp_path / "disk")


@pytest.mark.usefixtures("replaying_here")
def test_a_killed_run_resumes_on_an_empty_disk_and_is_exported(azure, cli, shallow, on_a_disk, eagerly, tmp_path):  # noqa: F811
    named = {"--train": shallow.train, "--eval": shallow.held_out, "--vocab": shallow.vocab, "--model": shallow.config}
    inputs = [word for flag, path in named.items() for word in (flag, azure.put(f"data/{path.name}", path))]
    command = ["pretrain", *inputs, *FLAGS.split(), "--output", azure / "run"]
    (brake := tmp_path / "brake").touch()
    own = {"TFBERT_CACHE": str(tmp_path / "other-host"), "BRAKE": str(brake), **EAGERLY}
    with Job(["-m", "tests.unruly", "waits-after-step-3", *command], environment=own) as job:
        job.wait_for(lambda: azure.checkpoints() == [2], pause=0.5)
        cli(*command).assert_refused(f"Another job is running in {azure / 'run'}")
    resumed = cli(*command)
    assert (resumed.code, "Resuming after step 2" in resumed.err, "Preparing" in resumed.err) == (0, True, False), (
        resumed.err
    )
    assert_same_run(azure, on_a_disk, tmp_path / "copy")
    assert azure.checkpoints() == [4, 6]

    azure.wipe_disk()
    outcome = cli("export", azure / "run", "--embed", "--no-tokenizer", "--output", azure / "serving")
    assert (outcome.code, outcome.out.strip()) == (0, azure / "serving/1"), outcome.err
    assert [key for key in azure.proxy.keys("PUT") if "/serving/" in key][-1].endswith("/1/saved_model.pb")
    assert "embed" in tf.saved_model.load(str(azure.download("serving/1", tmp_path / "1"))).signatures


@pytest.mark.parametrize("pattern", ["", "/a.txt", "/a*", "/**/*.txt", "/?.txt", "/c/?", "/x[1].txt"])
def test_a_url_finds_what_the_same_path_does_on_a_disk(azure, tmp_path, pattern):
    test_requests.test_a_url_finds_what_the_same_path_does_on_a_disk(azure, tmp_path, pattern)


def test_only_what_has_changed_is_fetched_again(azure):
    url = azure.put("data/a.txt", b"one")[:-6]
    azure.put("data/b.txt", b"two")
    find_files(url)
    azure.put("data/b.txt", b"TWO"), azure.proxy.passed.clear()
    assert [path.read_text() for path in find_files(url)] == ["one", "TWO"]
    assert {key.rpartition("/")[2] for key in azure.proxy.keys("GET") if key.endswith(".txt")} == {"b.txt"}
    with pytest.raises(UserError, match="No file matches"):
        find_files(f"{url}/a.txt?")


def test_a_url_may_name_the_account(azure):
    url = azure.put("data/a.txt", b"one").replace(f"az://{BUCKET}", f"abfss://{BUCKET}@{ACCOUNT}.dfs.core.windows.net")
    assert [path.read_text() for path in find_files(url.removesuffix("a.txt"))] == ["one"]  # The string still counts.


def test_of_eight_jobs_one_gets_the_lease(azure):
    leases = [Lease(Bucket(azure / "lease", urgent=True), "the run") for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        won = [*pool.map(Lease.acquire, leases)]
    leases[won.index(True)].release()
    assert (sum(won), len(azure.names("lease"))) == (1, 1)


def test_an_upload_in_blocks_is_not_committed_without_the_lease(azure, tmp_path, caplog):
    def guard():
        if azure.proxy.keys("PUT"):
            raise TfbertError("It was taken over.")

    (path := tmp_path / "large").write_bytes(bytes(2**26 + 1))
    with pytest.raises(TfbertError, match="taken over"):
        Bucket(azure / "run", guard).upload(path, "large")
    wait_until(lambda: not asyncio.all_tasks(fsspec.asyn.get_loop()))
    gc.collect()
    assert (azure.names(), "Traceback" in caplog.text) == ([], False)


def test_mistakes_are_refused_at_once(azure, azurite, monkeypatch):
    azurite[1].pipe_file(azure / "a.txt", gzip.compress(b"a"), content_settings={"content_encoding": "gzip"})
    with pytest.raises(UserError, match="Content-Encoding: gzip"):
        find_files(azure / "a.txt")
    for container in ("absent", "Not_A_Name"):
        with pytest.raises(UserError, match="is refused"):
            Bucket(f"az://{container}/run").create("a", b"")

    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(azure.proxy.endpoint, "aHVzaA=="))
    adlfs.AzureBlobFileSystem.clear_instance_cache()
    with pytest.raises(UserError, match="credentials") as refusal:
        find_files(azure / "texts")
    assert "aHVzaA" not in str(refusal.value)

    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    adlfs.AzureBlobFileSystem.clear_instance_cache()
    with pytest.raises(UserError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        find_files(azure / "texts")
