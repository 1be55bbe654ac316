"""`serve` against `predict`, and its memory under good and bad requests. The clients share its cores."""

import json
import random
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import TypeVar

import vitexport
from benchmarking.targets import Target
from tests.support.client import form
from vitexport.data.folders import find_files

T = TypeVar("T")

_CLIENTS, _CHUNKS = 8, 3
_FEW, _MANY, _BAD_ONE_IN = 2_000, 20_000, 10


def command(name: str, bundle: Path, threads: int, *arguments: object) -> list[str]:
    options = "--precision", "int8", "--backend", "cpu", "--threads", threads, "--json", "-q"
    return [sys.executable, "-m", "vitexport", *map(str, (name, bundle, *arguments, *options))]


@contextmanager
def _served(bundle: Path, threads: int) -> Iterator[str]:
    arguments = command("serve", bundle, threads, "--port", 0, "--name", "model", "--no-require-token")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"].removeprefix("http://")
        finally:
            server.terminate()


def _send(client: HTTPConnection, path: str, body: bytes, headers: dict | None = None) -> tuple[int, bytes]:
    client.request("POST", path, body, headers or {})
    reply = client.getresponse()
    return reply.status, reply.read()


def _by_clients(
    address: str, numbers: Sequence[int], ask: Callable[[HTTPConnection, int], T]
) -> dict[int, T]:
    """Each client keeps its connection, and sends its next request once it has its reply."""
    left = iter(numbers)

    def work(_: int) -> dict[int, T]:
        with closing(HTTPConnection(address)) as client:
            return {number: ask(client, number) for number in left}

    with ThreadPoolExecutor(_CLIENTS) as pool:
        return {number: each for found in pool.map(work, range(_CLIENTS)) for number, each in found.items()}


def rate(title: str, bundle: Path, images: Path, threads: int) -> Iterator[Target]:
    """The two take turns, and neither's loading is timed."""
    paths, local, served, replies = find_files(images), 0.0, 0.0, {}
    bodies = [each.read_bytes() for each in paths]
    with (
        _served(bundle, threads) as address,
        vitexport.load(bundle, precision="int8", backend="cpu", threads=threads) as model,
    ):
        model.predict(paths[0])
        for first in [*range(min(_CHUNKS, len(paths)))] * 2:
            numbers, start = range(first, len(paths), _CHUNKS), time.perf_counter()
            list(model.stream(*paths[first::_CHUNKS]))
            middle = time.perf_counter()
            replies |= _by_clients(address, numbers, lambda client, at: _send(client, "/predict", bodies[at]))
            local, served = local + middle - start, served + time.perf_counter() - middle
        batch = _metric(address, "vitexport_batch_size_sum") / _metric(address, "vitexport_batch_size_count")
    printed = subprocess.run(command("predict", bundle, threads, *paths), capture_output=True, check=True)
    lines = map(json.loads, printed.stdout.splitlines())
    same = sum(
        json.loads(replies[at][1]) | {"source": line["source"]} == line for at, line in enumerate(lines)
    )
    rates = f"predict {2 * len(paths) / local:.1f} and serve {2 * len(paths) / served:.1f} images a second"
    print(f"{title}: {rates}, in batches of {batch:.1f} on average.", flush=True)
    yield f"{title} `serve` with {_CLIENTS} clients, against `predict`'s rate", local / served, ">=", 0.85
    yield f"{title} replies that equal `predict`'s line to the last digit", same / len(paths), ">=", 1


def memory(bundle: Path, images: Path, threads: int) -> Iterator[Target]:
    bodies = [each.read_bytes() for each in find_files(images)]

    def ask(client: HTTPConnection, number: int) -> tuple[int, int]:
        """The status that it gets, and the one that it should."""
        body = bodies[number % len(bodies)]
        if number % _BAD_ONE_IN:
            request = (body,) if number % 2 else form((f"{number}.jpg", body))
            return _send(client, "/predict", *request)[0], 200
        return _bad_request(client, body, number // _BAD_ONE_IN)

    with _served(bundle, threads) as address:
        statuses, sizes = Counter[tuple[int, int]](), []
        for numbers in (range(_FEW), range(_FEW, _MANY)):
            statuses.update(_by_clients(address, numbers, ask).values())
            sizes.append(_metric(address, "process_resident_memory_bytes") / 1e6)
        held = _metric(address, "vitexport_queue_requests")
    print(f"The server has {sizes[0]:.0f} MB after {_FEW:,} requests, and {sizes[1]:.0f} MB after {_MANY:,}.")
    yield f"`serve`'s memory after {_MANY:,} requests, against {_FEW:,}", sizes[1] / sizes[0], "<=", 1.1
    wrong = sum(count for (got, wanted), count in statuses.items() if got != wanted)
    yield "Of those, replies with the wrong status, and requests still held", wrong + held, "<=", 0


def _bad_request(client: HTTPConnection, photo: bytes, number: int) -> tuple[int, int]:
    half, head = (
        photo[: len(photo) // 2],
        b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n",
    )
    match number % 7:
        case 0:
            return _send(client, "/predict", half)[0], 400
        case 1:
            return _send(client, "/predict", random.Random(number).randbytes(len(photo)))[0], 400
        case 2:
            return _send(client, "/predict", *form((f"{number}.jpg", half)))[0], 400
        case 3:
            return _send(client, "/v2/models/model/infer", half)[0], 400
        case 4:
            with socket.create_connection((client.host, client.port)) as own, own.makefile("rb") as reply:
                own.sendall(head % 10**9)
                return int(reply.readline().split()[1]), 413
    # It leaves halfway through its body, or before its reply.
    with socket.create_connection((client.host, client.port)) as own:
        own.sendall(head % len(photo) + (half if number % 7 == 5 else photo))
    return 0, 0


def _metric(address: str, name: str) -> float:
    with closing(HTTPConnection(address)) as client:
        client.request("GET", "/metrics")
        return float(re.search(rf"^{name} (.*)", client.getresponse().read().decode(), re.MULTILINE)[1])
