"""`serve` on its defaults, under a memory cap and with 1,024 descriptors, among its worst clients."""

import asyncio
import io
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

import vitexport
from benchmarking import crowd, mediamtx
from benchmarking.crowd import Habit
from benchmarking.memory import resident_bytes
from benchmarking.targets import Target
from tests.support.client import Client, wait_until
from vitexport.bundle.reading import open_bundle
from vitexport.media.images import built_in_folder

_ALLOWED, _DESCRIPTORS = 1_000_000_000, 1024
_SETTLING, _JUDGED = 30, 15
"""In seconds."""
_SECONDS_APART = {"small photo": 0.5, "phone's photo": 5}


def targets(root: Path, model: str, threads: int) -> Iterator[Target]:
    """The segmenter and the depth model are two layers: it is their full-size maps that take the memory."""
    exports = {
        "ViT-Tiny": partial(vitexport.export, model, batch="1:8"),
        "A segmenter": partial(
            vitexport.export, _mapper(19), task="segment", size=256, preprocessing="imagenet"
        ),
        "A depth model": partial(
            vitexport.export, _mapper(1), task="depth", size=256, preprocessing="imagenet"
        ),
    }
    for title, export in exports.items():
        if not (root / title).exists():
            export(output=root / title)
    # For this side's own sockets.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with closing(mediamtx.Camera(root)) as camera:
        talking = [Habit("half a header", 1100, b"POST /predict HTTP/1.1\r\nHost: "), *crowd.slow()]
        photos = _good_photos()
        yield from _run("ViT-Tiny, slow clients", root / "ViT-Tiny", threads, camera, talking, photos)
        for title in exports:
            habits = [
                Habit("idle", 1100, b""),
                *crowd.slow(),
                *crowd.huge(open_bundle(root / title).manifest.input),
            ]
            run = partial(_run, bundle=root / title, threads=threads, camera=camera, habits=habits)
            yield from run(f"{title}, all clients", photos=photos)
            if title == "A segmenter":  # A phone's mask takes so long that it keeps the largest images out.
                yield from run(f"{title}, no phone", photos={"small photo": photos["small photo"]})


def _mapper(maps: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.GELU(), nn.Conv2d(16, maps, 1))


def _run(
    title: str,
    bundle: Path,
    threads: int,
    camera: mediamtx.Camera,
    habits: list[Habit],
    photos: dict[str, bytes],
) -> Iterator[Target]:
    options = "--port", 0, "--name", "model", "--no-require-token", "--threads", threads, "--json"
    command = [sys.executable, "-m", "vitexport", "serve", *map(str, (bundle, camera.url, *options))]
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile())
        limited = ["sh", "-c", f'ulimit -n {_DESCRIPTORS} && exec "$@"', "sh", *command]
        server = stack.enter_context(subprocess.Popen(limited, stdout=subprocess.PIPE, stderr=log))
        stack.callback(server.kill)
        client = Client(json.loads(server.stdout.readline())["url"])
        wait_until(lambda: client("/health").json["cameras_up"])
        idle = resident_bytes(server.pid, "VmRSS")
        usual = {name: median(_seconds(client, each) for _ in range(5)) for name, each in photos.items()}
        # The kernel then refuses it any more private memory, whether or not it would have been touched.
        resource.prlimit(
            server.pid, resource.RLIMIT_DATA, (resident_bytes(server.pid, "VmData") + _ALLOWED,) * 2
        )
        statuses = Counter[tuple[str, int]]()
        senders = (partial(_photos, client, each, _SECONDS_APART[name]) for name, each in photos.items())
        *times, rate = asyncio.run(
            _among(habits, client, statuses, *senders, partial(_restarted_rate, client, camera))
        )
        peak = resident_bytes(server.pid, "VmHWM") - idle
        log.seek(0)
        faults = log.read().count(b"Traceback") + sum(n for (_, code), n in statuses.items() if code == 500)

    print(f"{title}: {idle / 1e6:.0f} MB when idle.")
    longest = {}
    for (name, seconds), each in zip(usual.items(), times, strict=True):
        before, late = np.split(np.subtract(each, seconds), [round(_SETTLING / _SECONDS_APART[name])])
        longest[name] = max(late)
        print(
            f"  A {name} usually takes {1000 * seconds:.0f} ms. Its median delay is {median(late):.2f} s, "
            f"and the longest at first {max(before):.2f} s."
        )
    for name in dict.fromkeys(name for name, _ in sorted(statuses)):
        counts = (f"{n} x {code or 'dropped'}" for (own, code), n in sorted(statuses.items()) if own == name)
        print(f"  {name}: {', '.join(counts)}", flush=True)
    yield f"{title}: peak MB above idle", peak / 1e6, "<=", _ALLOWED // 10**6
    for name, delay in longest.items():
        yield f"{title}: a {name}'s longest delay after {_SETTLING} s, in s", delay, "<=", 2
    yield f"{title}: the restarted camera's rate, against its own", rate / mediamtx.FPS, ">=", 0.5
    yield f"{title}: tracebacks, and replies of 500", faults, "<=", 0


async def _among(
    habits: list[Habit], client: Client, statuses: Counter[tuple[str, int]], *tasks: Callable[[], Any]
) -> list[Any]:
    """The tasks have threads, so that they do not wait for the crowd's turn."""
    address = "127.0.0.1", int(client.address.rpartition(":")[2])
    others = [
        asyncio.create_task(crowd.keep_coming(address, each, statuses))
        for each in habits
        for _ in range(each.clients)
    ]
    results = await asyncio.gather(*map(asyncio.to_thread, tasks))
    for each in filter(asyncio.Task.done, others):
        each.result()
    return results


def _good_photos() -> dict[str, bytes]:
    """A phone's has 12 megapixels, and with a sensor's noise about 3 MB."""
    small = built_in_folder() / "cat.jpg"
    with Image.open(small) as image:
        large = np.asarray(image.resize((4000, 3000)), np.int16)
    noisy = (large + np.random.default_rng(0).integers(-8, 9, large.shape, np.int16)).clip(0, 255)
    Image.fromarray(noisy.astype(np.uint8)).save(content := io.BytesIO(), "JPEG", quality=92)
    return dict(zip(_SECONDS_APART, (small.read_bytes(), content.getvalue()), strict=True))


def _photos(client: Client, photo: bytes, seconds_apart: float) -> list[float]:
    """Each is sent on time, whether or not the last has been answered."""
    with ThreadPoolExecutor(32) as pool:
        sent, begun = [], time.monotonic()
        for offset in np.arange(0, _SETTLING + _JUDGED, seconds_apart):
            time.sleep(max(begun + offset - time.monotonic(), 0))
            sent.append(pool.submit(_seconds, client, photo))
    return [each.result() for each in sent]


def _seconds(client: Client, photo: bytes) -> float:
    """On a new connection. Infinite unless it is answered with 200."""
    started = time.monotonic()
    with suppress(OSError):
        if client("/predict", photo).status == 200:
            return time.monotonic() - started
    return math.inf


def _restarted_rate(client: Client, camera: mediamtx.Camera) -> float:
    """To come back, the camera needs a new descriptor."""
    begun = time.monotonic()
    time.sleep(_SETTLING / 3)
    camera.close()
    camera.start()
    counts = []
    for seconds in (_SETTLING, _SETTLING + _JUDGED):
        time.sleep(max(begun + seconds - time.monotonic(), 0))
        counts.append((client("/status").json["cameras"][0]["results"], time.monotonic()))
    results, seconds = np.diff(counts, axis=0)[0]
    return results / seconds
