"""Real servers on the loopback, and a proxy that puts faults between one of them and tfbert."""

import collections
import contextlib
import http.client
import http.server
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path

import pytest

BUCKET = "tests"
KEY_ID, SECRET = "AKIDOFTHETESTS", "secret-of-the-tests"
_SERVICES = ("master", "volume", "filer", "s3")


def environment_for(endpoint):
    """With these the SDK looks nowhere else, for a server or for keys."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "*",
        "no_proxy": "*",
    }


def client_of(endpoint):
    import s3fs

    return s3fs.S3FileSystem(
        key=KEY_ID, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False, skip_instance_cache=True
    )


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [own.getsockname()[1] for own in sockets]


@contextlib.contextmanager
def s3_server(folder):
    """Gives its endpoint, once its bucket takes writes."""
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with serving(command, ports["s3.port"], folder, os.environ | environment_for(endpoint)):
        (client := client_of(endpoint)).mkdir(BUCKET)
        for name in ("ready", "steady"):  # A new server holds its second write for 15 s, while it adds volumes.
            client.pipe_file(f"{BUCKET}/{name}", b"yes")
        yield endpoint


def installed(program):
    """A program that .ci/run has put below the virtual environment."""
    if not (path := Path(sys.prefix, program)).exists():
        pytest.skip(f"needs {path}: .ci/run installs it")
    return path


@contextlib.contextmanager
def serving(command, port, folder, variables):
    """Runs a server in the folder. The block begins once it listens."""
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output, process_group=0)
    try:
        while not _is_listening(port):
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


class Proxy(http.server.ThreadingHTTPServer):
    """It asks `fault(method, key)` of each request, which may also wait. That returns None to pass the request on, a
    status to answer with, "drop" to hang up, "lose" to hang up once the server has acted, or "cut" to send half of
    the answer.

    Attributes:
        passed: The method and the key of each request that the server has carried out.
        sent: The bytes of its answers, by key.
    """

    daemon_threads, request_queue_size = True, 128

    def __init__(self, endpoint, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.upstream, self.endpoint = urllib.parse.urlsplit(endpoint).netloc, f"http://{host}:{self.server_port}"
        self.fault, self.passed = lambda method, key: None, []
        self.sent = collections.Counter()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Killed clients hang up."""

    def keys(self, method):
        return [key for done, key in self.passed if done == method]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def relay(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        key = urllib.parse.unquote(self.path).removeprefix(f"/{BUCKET}/")
        fault = self.server.fault(self.command, key) if len(body) == length else "drop"
        if isinstance(fault, int):
            code = {503: "SlowDown", 403: "AccessDenied"}.get(fault, "InternalError")
            content = f"<Error><Code>{code}</Code><Message>{code} for {KEY_ID}, {SECRET}</Message></Error>".encode()
            self.answer(fault, [("Content-Length", str(len(content)))], b"" if self.command == "HEAD" else content)
        elif fault == "drop":
            self.close_connection = True
        else:
            self.pass_on(body, key, fault)

    def pass_on(self, body, key, fault):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            content = response.read()
        if response.status < 300:
            self.server.passed.append((self.command, key))
            self.server.sent[key] += len(content)
        headers = [(name, value) for name, value in response.getheaders() if name.lower() != "transfer-encoding"]
        headers += [] if response.getheader("Content-Length") else [("Content-Length", str(len(content)))]
        self.close_connection = fault in ("lose", "cut")
        if fault != "lose":
            self.answer(response.status, headers, content[: len(content) // 2] if fault == "cut" else content)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay
