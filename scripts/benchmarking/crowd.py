"""Clients that are slow, idle or huge. Each comes back as soon as the server has answered or dropped it."""

import asyncio
import gzip
import json
import socket
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from tests.support.client import encoded, form
from vitexport.bundle.graphs import TensorSpec

_INFER = "/v2/models/model/infer"
_HUGE = 8000


@dataclass(frozen=True)
class Habit:
    name: str
    clients: int
    sends: bytes
    trickles: bool = False
    """Whether it then sends a byte every 5 seconds."""
    reads: bool = True


def request(path: str, body: bytes, headers: dict | None = None, length: int | None = None) -> bytes:
    fields = {"Host": "localhost", "Connection": "close", "Content-Length": length or len(body)}
    lines = (f"{name}: {value}\r\n" for name, value in (fields | (headers or {})).items())
    return f"POST {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode() + body


def slow() -> list[Habit]:
    return [
        Habit("slow headers", 32, b"POST /predict HTTP/1.1\r\nHost: ", trickles=True),
        Habit("a byte every 5 s", 32, request("/predict", b"", length=30_000_000), trickles=True),
        Habit(
            "stalls after 29 MB", 4, request("/predict", bytes(29_000_000), length=30_000_000), trickles=True
        ),
    ]


def huge(takes: TensorSpec) -> Iterator[Habit]:
    small = encoded(Image.new("RGB", (64, 64)))
    yield Habit("16-bit PNG", 2, request("/predict", _deep_png()))
    yield Habit("forms of 30 MB", 32, request("/predict", *form(("a.png", small.ljust(30_000_000)))))
    packed = gzip.compress(small.ljust(31_000_000))
    yield Habit("31 MB in gzip", 4, request("/predict", packed, {"Content-Encoding": "gzip"}))
    yield Habit("annotate", 2, request("/predict?annotate=true", _flat("jpeg", _HUGE, progressive=True)))
    yield Habit("arrays", 2, request("/predict?arrays=true", _flat("png", 7000)))
    yield Habit("never reads", 4, request("/predict?arrays=true", _flat("png", 4000)), reads=False)
    yield Habit("cut off", 2, request("/predict", _flat("png", 7000)[:-2000]))

    batch = np.random.default_rng(0).normal(size=(takes.batches[-1], *takes.shape[1:])).astype(np.float32)
    tensor = {"name": takes.name, "shape": batch.shape, "datatype": "FP32"}
    text = json.dumps({"inputs": [tensor | {"data": batch.ravel().tolist()}]}).encode()
    yield Habit("JSON tensors", 2, request(_INFER, text))
    yield Habit("JSON of empty lists", 1, request(_INFER, b"[" + b"[]," * 10_000_000 + b"[]]"))
    text = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": batch.nbytes}}]}).encode()
    length = {"Inference-Header-Content-Length": len(text)}
    yield Habit("binary tensors", 2, request(_INFER, text + batch.tobytes(), length))


async def keep_coming(address: tuple[str, int], habit: Habit, statuses: Counter[tuple[str, int]]) -> None:
    while True:
        status = await visit(address, habit)
        statuses[habit.name, status] += 1
        if status == 503:
            await asyncio.sleep(1)  # As Retry-After asks.


async def visit(address: tuple[str, int], habit: Habit) -> int:
    """The reply's status, or 0 if there was none."""
    loop, status = asyncio.get_running_loop(), 0
    with socket.socket() as own, suppress(OSError):
        own.setblocking(False)
        await loop.sock_connect(own, address)
        await loop.sock_sendall(own, habit.sends)
        first = asyncio.ensure_future(loop.sock_recv(own, len("HTTP/1.1 200")))
        try:
            while not (await asyncio.wait([first], timeout=5 if habit.trickles else None))[0]:
                await loop.sock_sendall(own, b"a")
        finally:
            first.cancel()
            await asyncio.gather(first, return_exceptions=True)
        status = int(first.result()[-3:] or 0)
        if not habit.reads:
            await asyncio.sleep(15 * (status == 200))
        while habit.reads and not habit.trickles and await loop.sock_recv(own, 1 << 20):
            await asyncio.sleep(0)
    return status


@cache
def _flat(kind: str, side: int, **options: bool) -> bytes:
    return encoded(Image.new("RGB", (side, side), "teal"), kind, **options)


@cache
def _deep_png() -> bytes:
    """In RGB, which Pillow cannot write."""
    packer, row = zlib.compressobj(1), b"\0" + b"\x90\x11" * 3 * _HUGE
    pixels = b"".join(packer.compress(row) for _ in range(_HUGE)) + packer.flush()
    chunks = b"IHDR" + struct.pack(">IIBBBBB", _HUGE, _HUGE, 16, 2, 0, 0, 0), b"IDAT" + pixels, b"IEND"
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
