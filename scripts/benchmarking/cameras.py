"""Four RTSP cameras on loopback in one `predict`, of which one is off for longer than the time-out."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarking.serving import command
from benchmarking.targets import Target
from tests.support.cameras import RtspCamera

_CAMERAS, _SIZE = 4, (640, 360)
_SETTLING, _PHASE = 5, 15
"""In seconds. The phases are before, during and after the outage."""


def targets(bundle: Path, threads: int, fps: int) -> Iterator[Target]:
    lines, start, restarted = _run(bundle, threads, fps)
    good = [each for each in lines if "error" not in each]
    # By camera, and then by phase.
    found = [
        [
            [
                each
                for each in good
                if each["camera"] == camera and (each["timestamp"] - start) // _PHASE == phase
            ]
            for phase in range(3)
        ]
        for camera in range(_CAMERAS)
    ]
    rates = np.array([[len(phase) / _PHASE for phase in camera] for camera in found])
    latencies = [[each["latency_ms"] for camera in found[1:] for each in camera[phase]] for phase in range(3)]
    p95 = [np.percentile(each, 95) for each in latencies]
    # A backlog in the network or the decoder would not show in the latency, but against the camera's clock.
    lags = [
        [np.median([each["timestamp"] - each["time"] for each in phase]) for phase in camera]
        for camera in found[1:]
    ]
    back = min((each["timestamp"] for each in found[0][2]), default=np.inf) - restarted
    print(f"At {fps} fps, results a second before, during and after the outage: {rates.round(1).tolist()}")
    print(f"The others' latency has a p95 of {np.round(p95).tolist()} ms.", flush=True)
    title = f"Four cameras at {fps} fps:"
    yield f"{title} the others' lowest rate, against before", (rates[1:, 1:] / rates[1:, :1]).min(), ">=", 0.9
    yield (
        f"{title} the slowest camera's rate, against the fastest's",
        rates[:, 0].min() / rates[:, 0].max(),
        ">=",
        0.9,
    )
    yield f"{title} the others' longest latency, in ms", max(map(max, latencies)), "<=", 500
    yield (
        f"{title} their change in lag behind the camera, in ms",
        1000 * np.ptp(lags, axis=1).max(),
        "<=",
        100,
    )
    yield f"{title} seconds until the restarted one has results", back, "<=", 5


def _run(bundle: Path, threads: int, fps: int) -> tuple[list[dict], float, float]:
    """The lines, when the first phase began, and when camera 0 was on again."""
    with ExitStack() as stack:
        cameras = [stack.enter_context(closing(RtspCamera(*_SIZE, fps))) for _ in range(_CAMERAS)]
        output = stack.enter_context(tempfile.TemporaryFile())
        arguments = command("predict", bundle, threads, *(each.url for each in cameras))
        running = stack.enter_context(subprocess.Popen(arguments, stdout=output))
        stack.callback(running.terminate)
        time.sleep(_SETTLING)
        start = time.time()
        time.sleep(_PHASE)
        cameras[0].close()
        time.sleep(_PHASE)
        cameras[0].start()
        restarted = time.time()
        time.sleep(_PHASE)
        running.terminate()
        if running.wait():
            raise SystemExit(f"predict exited with {running.returncode}.")
        output.seek(0)
        return list(map(json.loads, output)), start, restarted
