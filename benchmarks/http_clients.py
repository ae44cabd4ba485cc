"""Servers as processes on loopback, and clients that take little of the cores which they share with them."""

import asyncio
import contextlib
import json
import os
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfbert.items.questions import read_questions

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROUTE = "/v1/embeddings"


def texts_of(squad: Path) -> dict[str, list[str]]:
    """SQuAD's questions and paragraphs, shuffled."""
    questions = list(read_questions([squad]))
    texts = {"questions": [one.question for one in questions], "paragraphs": sorted({one.context for one in questions})}
    for own in texts.values():
        random.Random(0).shuffle(own)
    return texts


def body_of(text: str) -> bytes:
    """As the `openai` client sends it."""
    return json.dumps({"model": "model", "input": text, "encoding_format": "base64"}).encode()


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def to(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def post(self, body: bytes) -> Response:
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self.writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        first, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().lower().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        return Response(int(first.split()[1]), headers, await self.reader.readexactly(int(headers["content-length"])))


async def ask(port: int, body: bytes) -> Response:
    connection = await Connection.to(port)
    with contextlib.closing(connection.writer):
        return await connection.post(body)


async def closed_loop(port: int, bodies: Sequence[bytes], clients: int, seconds: float) -> tuple[float, list[float]]:
    """The requests a second, and each one's seconds. A client asks again as soon as it has its answer."""
    waiting = iter(bodies * 10)
    times: list[float] = []
    began = time.perf_counter()

    async def client() -> None:
        connection = await Connection.to(port)
        with contextlib.closing(connection.writer):
            while (sent := time.perf_counter()) < began + seconds:
                response = await connection.post(next(waiting))
                assert response.status == 200, response
                times.append(time.perf_counter() - sent)

    await asyncio.gather(*(client() for _ in range(clients)))
    return len(times) / (time.perf_counter() - began), times


class Running(NamedTuple):
    process: subprocess.Popen
    port: int
    seconds_to_first_answer: float


@contextlib.contextmanager
def running(command: Sequence[object], environment: Mapping[str, str] = {}) -> Iterator[Running]:
    """A server that takes --host and --port, once it has answered."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    began = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, env=os.environ | environment, stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(words)} ended:\n{log.read()[-3000:]}")
                time.sleep(0.02)
            yield Running(process, port, time.perf_counter() - began)
        finally:
            process.terminate()


def _answers(port: int) -> bool:
    with contextlib.suppress(ConnectionError):
        response = asyncio.run(ask(port, body_of("Hello.")))
        assert response.status == 200, response
        return True
    return False
