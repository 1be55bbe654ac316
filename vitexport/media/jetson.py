"""Decoding in a Jetson's hardware, through GStreamer. Where that fails, FFmpeg takes over."""

import os
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from threading import Event
from urllib.parse import quote

import numpy as np

from vitexport import progress
from vitexport.errors import MachineError, warn
from vitexport.media.frames import VideoFrame
from vitexport.media.live.cameras import NEWEST_ONLY, NV12, Camera, FFmpegCamera, GStreamerCamera
from vitexport.media.live.connections import read_pipeline, read_stream
from vitexport.media.video.reading import Index, Report, read_frames

DECODER, CONVERTER = "nvv4l2decoder", "nvvidconv"

_PATIENCE = 10.0
_MOST_DIFFERENCE = 2.0
"""Mean grey levels. Converting to BT.601 rounds by about one, and a wrong colour range gives ten."""
_HALF_A_MILLISECOND = 0.0005


def read_file(
    path: Path, bit_depth: int | None = None, report: Report = warn
) -> Generator[VideoFrame, None, None]:
    """The hardware is trusted only if its first frame is like FFmpeg's. If it stops, FFmpeg goes on."""
    index, count, time = Index(path), 0, -1.0
    (first,) = index.read(0, 1, 1, lambda frame: frame)
    try:
        if not index.is_intact:
            raise ConnectionError("it is damaged, and only FFmpeg says what is lost")
        # By its descriptor, since gst-launch would read a name as its own syntax.
        with path.open("rb") as file, progress.task(f"Reading {path.name}") as update:
            source = f"filesrc location=/proc/{os.getpid()}/fd/{file.fileno()}"
            pipeline = _decoding(Camera(path.name), source, first)
            with closing(read_pipeline(pipeline, _PATIENCE, live=False)) as frames:
                for frame in frames:
                    if not count:
                        _require_alike(frame, first)
                    update(count := count + 1, index.count)
                    time = frame.time
                    yield frame
        if count >= index.count:
            return
        raise ConnectionError(f"it gave {count} of {index.count} frames")
    except (ConnectionError, MachineError) as error:
        _note_fallback(str(path), error)
    with closing(read_frames(path, report=report, bit_depth=bit_depth)) as frames:
        yield from (frame for frame in frames if frame.time > time + _HALF_A_MILLISECOND)


class RtspReader:
    """It keeps to the hardware if that has once given a frame, and otherwise to FFmpeg."""

    def __init__(self, camera: FFmpegCamera, bit_depth: int | None, is_alive: Callable[[], None]) -> None:
        """`is_alive` is called when the camera has answered, since the pipeline must then connect anew."""
        self._camera, self._bit_depth, self._is_alive = camera, bit_depth, is_alive
        self._works: bool | None = None

    def connect(self, patience: float, stopped: Event | None = None) -> Generator[VideoFrame, None, None]:
        camera, depth = self._camera, self._bit_depth
        if self._works is not False:
            with closing(read_stream(camera, patience, depth)) as frames:
                first = next(frames)
            self._is_alive()
            location = quote(camera.address, safe=":/?&=@%+,;[]")
            source = f'rtspsrc location="{location}" protocols=tcp latency=0 ! application/x-rtp,media=video'
            try:
                pipeline = _decoding(camera, source, first, NEWEST_ONLY)
                silence = patience if self._works else patience / 2
                with closing(read_pipeline(pipeline, silence, stopped=stopped)) as frames:
                    for frame in frames:
                        self._works = True
                        yield frame
            except (ConnectionError, MachineError) as error:
                if self._works or (stopped and stopped.is_set()):
                    raise
                self._works = False
                _note_fallback(camera.name, error)
                self._is_alive()
        yield from read_stream(camera, patience, depth)


def _decoding(camera: Camera, source: str, first: VideoFrame, ending: str = "") -> GStreamerCamera:
    if not first.is_ordinary:
        raise ConnectionError(
            "its frames are rotated, interlaced, odd in size or shape, or not in 8-bit 4:2:0"
        )
    words = f"{source} ! parsebin ! {DECODER} ! {CONVERTER} ! {NV12} {ending}"
    return GStreamerCamera(camera.name, camera.secrets, tuple(words.split()))


def _require_alike(frame: VideoFrame, wanted: VideoFrame) -> None:
    if frame.size != wanted.size:
        raise ConnectionError("its first frame is of another size than FFmpeg's")
    difference = np.abs(np.asarray(frame.image, np.int16) - np.asarray(wanted.image)).mean()
    if difference > _MOST_DIFFERENCE:
        raise ConnectionError(f"its first frame is {difference:.1f} grey levels from FFmpeg's")


def _note_fallback(name: str, error: ConnectionError | MachineError) -> None:
    reason = error.cause.rstrip(".") if isinstance(error, MachineError) else error
    warn(f"FFmpeg decodes {name} on the CPU, in place of the Jetson's hardware: {reason}.")
