"""One connection to a live source, through PyAV or GStreamer, or to a file that plays as one.

A GStreamer pipeline is a child process that writes raw frames to a pipe. So no Python bindings are needed,
and a camera driver that crashes cannot take us with it.
"""

import math
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from fractions import Fraction
from io import FileIO
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import IO

import numpy as np

from vitexport.errors import InputError, MachineError, first_line
from vitexport.media.frames import VideoFrame
from vitexport.media.live.cameras import NV12, SILENT, Busy, FFmpegCamera, GStreamerCamera, Unauthorized

_LAUNCHER = "gst-launch-1.0"
_REPORTER = "vitexport_identity"
_RGBA = "video/x-raw,format=RGBA"
_SECONDS_TO_EXIT = 2
_PAUSE = 0.1
"""Between two looks at whether to stop."""
_ARGUS_ERROR = re.compile(r"Error generated\.\s*(?:\S+, \w+:\d+\s*)?(.*)")
"""After a place in its source. Argus only prints it, and then ends the stream as if all were well."""
_REJECTED = re.compile(r"Unauthorized|Not authorized|Forbidden")
_ERROR = re.compile(r"(?:ERROR: (?:from element \S+ )?|WARNING: erroneous pipeline: )(.+)")
# Not from a pad's own `caps =` line: of two threads that announce one property at once, GLib drops one.
_CAPS = re.compile(rf"{_REPORTER}: last-message = event .*?type: caps (.+)")
_STAMP = re.compile(rf"{_REPORTER}: last-message = chain .*? pts: (\d+):(\d+):([\d.]+)")


def read_stream(
    camera: FFmpegCamera, patience: float, bit_depth: int | None = None
) -> Generator[VideoFrame, None, None]:
    """A camera has no end, so this always ends in a ConnectionError. `patience` is the longest silence."""
    import av

    failure = ConnectionError
    try:
        with av.open(
            camera.address,
            format=camera.format,
            options=dict(camera.options),
            timeout=(2 * patience, patience),
            metadata_errors="replace",
        ) as container:
            if not container.streams.video:
                raise InputError(f"{camera.name} has no video stream.", "Check its address.")
            if container.duration and camera.address.startswith("http"):
                raise InputError(
                    f"{camera.name} is a recording, and not live.", "Download it, and pass the file."
                )
            stream = container.streams.video[0]
            for packet in container.demux(stream):
                frames = []
                # A stream is joined between key frames, and loses packets.
                with suppress(av.FFmpegError):
                    frames = stream.decode(packet)
                for frame in frames:
                    pixel_shape = float(stream.sample_aspect_ratio or 1)
                    yield VideoFrame(frame, 0, pixel_shape, bit_depth, camera.name)
        reason = "it ended"
    except av.ExitError:
        reason = SILENT
    except (av.FFmpegError, OSError) as error:
        reason = camera.hiding(first_line(error))
        if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
            failure = Unauthorized
    # Not chained to FFmpeg's error, which holds the whole address.
    raise failure(reason)


def play(frames: Generator[VideoFrame, None, None], stopped: Event) -> Generator[VideoFrame, None, None]:
    """A file's frames, each arriving at its own time."""
    start = time.perf_counter()
    with closing(frames):
        for frame in frames:
            if stopped.wait(start + frame.time - time.perf_counter()):
                return
            frame.arrival = time.perf_counter()
            yield frame


def read_pipeline(
    camera: GStreamerCamera, patience: float, *, live: bool = True, stopped: Event | None = None
) -> Generator[VideoFrame, None, None]:
    """Until the pipeline ends. A failure, or a silence longer than `patience`, is a ConnectionError.

    So is a camera's end. Frames that are not `live` come as fast as they are read, with their own times.
    """
    if shutil.which(_LAUNCHER) is None:
        raise MachineError(
            f"{camera.name} needs {_LAUNCHER}, which is not on the PATH.",
            "Install it with: sudo apt install gstreamer1.0-tools gstreamer1.0-plugins-base",
        )
    reading, writing = os.pipe()
    is_nv12 = any(word.startswith(NV12) for word in camera.pipeline)
    # Frames get their own descriptor: Argus prints to stdout.
    tail = f"! videoconvert ! {NV12 if is_nv12 else _RGBA} ! identity name={_REPORTER} silent=false "
    tail += f"! fdsink fd={writing} sync={live}"
    with FileIO(reading) as pipe:
        with FileIO(writing, "w"):
            child = _start([*camera.pipeline, *tail.split()], writing, is_secret=bool(camera.secrets))
        assert child.stdout is not None
        log = _Log(child.stdout, keep_times=not live)
        try:
            yield from _frames(pipe, log, is_nv12, patience, live, stopped or Event())
            code, error = _stop(child, ending=True), log.finish()
            if code or log.argus_error or camera.is_endless:
                raise _failure(camera, error or (f"GStreamer exited with {code}" if code else "it ended"))
        except ConnectionError:
            if log.argus_error:
                raise Busy(f'Argus says "{log.argus_error}"') from None
            raise
        finally:
            pipe.close()
            _stop(child, ending=False)


def _start(words: list[str], descriptor: int, *, is_secret: bool) -> "subprocess.Popen[bytes]":
    """A pipeline with a password goes on stdin, since every user can read a command line."""
    own = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py"))]
    child = subprocess.Popen(
        own if is_secret else [_LAUNCHER, "--verbose", "--no-fault", "--", *words],
        stdin=subprocess.PIPE if is_secret else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=(descriptor,),
        env=os.environ | {"LC_ALL": "C.UTF-8"},
        start_new_session=True,  # Ctrl-C is for us, and we then stop it.
    )
    if child.stdin:
        with child.stdin:
            child.stdin.write(b"\0".join(map(os.fsencode, words)))
    return child


class _Log:
    """What gst-launch prints: the frames' shape once the elements agree on it, their times, and any error."""

    def __init__(self, output: IO[bytes], *, keep_times: bool) -> None:
        self._keep_times = keep_times
        self.shape: tuple[int, int, float] | None = None
        self.settled = Event()
        self._stamps: SimpleQueue[float] = SimpleQueue()
        self._error: str | None = None
        self.argus_error: str | None = None
        self._thread = Thread(target=self._read, args=(output,), daemon=True)
        self._thread.start()

    def next_stamp(self, patience: float) -> float:
        try:
            return self._stamps.get(timeout=patience)
        except Empty:
            raise ConnectionError("its frames have no times") from None

    def finish(self) -> str | None:
        self._thread.join(_SECONDS_TO_EXIT)
        return self._error

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in (each.decode(errors="replace").strip() for each in output):
                if found := _CAPS.search(line):
                    caps = dict(re.findall(r"([\w-]+)=\(\w+\)([\w/]+)", found[1].replace("\\", "")))
                    pixel = Fraction(caps.get("pixel-aspect-ratio", "1")) or 1
                    self.shape = int(caps["width"]), int(caps["height"]), float(pixel)
                    self.settled.set()
                elif self._keep_times and (found := _STAMP.search(line)):
                    self._stamps.put(3600 * int(found[1]) + 60 * int(found[2]) + float(found[3]))
                elif found := _ARGUS_ERROR.search(line):
                    self.argus_error = self.argus_error or found[1].rstrip(".") or "it failed"
                elif found := _ERROR.match(line):
                    self._error = self._error or found[1].rstrip(".")
        self.settled.set()


def _frames(
    pipe: FileIO, log: _Log, is_nv12: bool, patience: float, live: bool, stopped: Event
) -> Generator[VideoFrame, None, None]:
    import av

    _wait_for(log.settled.wait, 2 * patience, stopped)
    if (shape := log.shape) is None:
        return
    (width, height, pixel_shape), start = shape, None
    if is_nv12 and (width % 2 or height % 2):
        raise ConnectionError(f"its frames are {width}x{height}, and NV12 needs even sides")
    # GStreamer pads each row to four bytes.
    stored = (height * 3 // 2, width + -width % 4) if is_nv12 else (height, width, 4)
    while data := _read_exactly(pipe, math.prod(stored), patience, stopped):
        if log.shape != shape:
            raise ConnectionError("its frames changed in size")
        now = 0.0 if live else log.next_stamp(patience)
        start = now if start is None else start
        pixels = np.ascontiguousarray(np.frombuffer(data, np.uint8).reshape(stored)[:, :width])
        yield VideoFrame(
            av.VideoFrame.from_numpy_buffer(pixels, "nv12" if is_nv12 else "rgba"), now - start, pixel_shape
        )


def _read_exactly(pipe: FileIO, size: int, patience: float, stopped: Event) -> bytearray | None:
    data, filled = bytearray(size), 0
    while filled < size:
        _wait_for(lambda seconds: select.select([pipe], [], [], seconds)[0], patience, stopped)
        if not (count := pipe.readinto(memoryview(data)[filled:])):
            return None
        filled += count
    return data


def _wait_for(is_ready: Callable[[float], object], patience: float, stopped: Event) -> None:
    """Not past a stop, or a pipeline that has stalled would outlive us and keep its camera."""
    deadline = time.monotonic() + patience
    while not is_ready(_PAUSE):
        if stopped.is_set() or time.monotonic() > deadline:
            raise ConnectionError(SILENT)


def _stop(child: "subprocess.Popen[bytes]", *, ending: bool) -> int:
    """An interrupt lets a camera be released properly, which Argus needs before it is opened again."""
    if not ending and child.poll() is None:
        child.send_signal(signal.SIGINT)
    try:
        return child.wait(_SECONDS_TO_EXIT)
    except subprocess.TimeoutExpired:
        child.kill()
        return child.wait()


def _failure(camera: GStreamerCamera, reason: str) -> Exception:
    if lacking := re.search(r'no element "(.*)"', reason):
        fix = "CSI cameras need a Jetson with JetPack's multimedia packages. For a USB one, pass /dev/video0."
        return MachineError(
            f"GStreamer has no element {camera.hiding(lacking[1])} here.",
            fix if lacking[1].startswith("nv") else "Check its spelling, or install the plugin that has it.",
        )
    return (Unauthorized if _REJECTED.search(reason) else ConnectionError)(camera.hiding(reason))
