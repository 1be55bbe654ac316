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
_SETTLING, _CYCLES = 5, 4
_SECONDS = (6, 12, 6)
"""Of the phases before, during and after an outage. They take turns, since the machine's speed drifts."""

Span = tuple[float, float]


def targets(bundle: Path, threads: int, fps: int, *, keeps_up: bool) -> Iterator[Target]:
    """Unless the model `keeps_up`, the rate is the machine's speed, which varies by a quarter on its own."""
    lines, phases = _run(bundle, threads, fps)

    def within(camera: int, *spans: Span) -> list[dict]:
        own = (each for each in lines if each["camera"] == camera and "error" not in each)
        return [each for each in own if any(start <= each["timestamp"] < end for start, end in spans)]

    counts = np.array([[len(within(camera, *spans)) for spans in phases] for camera in range(_CAMERAS)])
    rates = counts / [sum(end - start for start, end in spans) for spans in phases]
    # For each of the other cameras, its results in each span.
    others = [[within(camera, span) for spans in phases for span in spans] for camera in range(1, _CAMERAS)]
    latencies = [each["latency_ms"] for camera in others for span in camera for each in span]
    # A backlog in the network or the decoder would not show in the latency, but against the camera's clock.
    lags = [
        [np.median([each["timestamp"] - each["time"] for each in span]) for span in own] for own in others
    ]
    back = max(
        min([each["timestamp"] for each in within(0, span)], default=np.inf) - span[0] for span in phases[2]
    )
    print(f"At {fps} fps, results a second before, during and after an outage: {rates.round(1).tolist()}")
    print(f"The others' median latency is {np.median(latencies):.0f} ms.", flush=True)
    title, before = f"Four cameras at {fps} fps:", rates[:, 0]
    if keeps_up:
        kept = (rates[1:, 1:] / rates[1:, :1]).min()
        yield f"{title} the others' lowest rate, against before", kept, ">=", 0.9
    whole = phases[0][0][0], phases[2][-1][1]
    gaps = (
        np.diff([each["timestamp"] for each in within(camera, whole)]).max() for camera in range(1, _CAMERAS)
    )
    yield f"{title} the others' longest wait between results, in ms", 1000 * max(gaps), "<=", 500
    yield f"{title} the slowest one's rate, against the fastest's", before.min() / before.max(), ">=", 0.9
    yield f"{title} the others' longest latency, in ms", max(latencies), "<=", 500
    yield (
        f"{title} their change in lag behind the camera, in ms",
        1000 * np.ptp(lags, axis=1).max(),
        "<=",
        100,
    )
    yield f"{title} seconds until the restarted one has results", back, "<=", 5


def _run(bundle: Path, threads: int, fps: int) -> tuple[list[dict], list[list[Span]]]:
    """The lines, and for each phase when it was."""
    phases: list[list[Span]] = [[], [], []]
    with ExitStack() as stack:
        cameras = [stack.enter_context(closing(RtspCamera(*_SIZE, fps))) for _ in range(_CAMERAS)]
        output = stack.enter_context(tempfile.TemporaryFile())
        arguments = command("predict", bundle, threads, *(each.url for each in cameras))
        running = stack.enter_context(subprocess.Popen(arguments, stdout=output))
        stack.callback(running.terminate)
        time.sleep(_SETTLING)
        for _ in range(_CYCLES):
            for spans, seconds, then in zip(
                phases, _SECONDS, (cameras[0].close, cameras[0].start, None), strict=True
            ):
                start = time.time()
                time.sleep(seconds)
                if then:
                    then()
                spans.append((start, time.time()))
        running.terminate()
        if running.wait():
            raise SystemExit(f"predict exited with {running.returncode}.")
        output.seek(0)
        return list(map(json.loads, output)), phases
