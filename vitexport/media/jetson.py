"""Decoding and scaling in a Jetson's hardware, through GStreamer. Where that fails, FFmpeg takes over."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import Event
from urllib.parse import quote

import numpy as np

from vitexport import progress
from vitexport.bundle import Preprocessing, Size, nearest
from vitexport.errors import MachineError, warn
from vitexport.media.frames import VideoFrame
from vitexport.media.live.cameras import NEWEST_ONLY, RGBA, Camera, FFmpegCamera, GStreamerCamera
from vitexport.media.live.connections import read_pipeline, read_stream
from vitexport.media.preprocess import resized_size
from vitexport.media.video.reading import Index, Report, read_frames

DECODER, SCALER = "nvv4l2decoder", "nvvidconv"
BEST_FILTER = "interpolation-method=5"
"""Its default is the nearest pixel."""

_PATIENCE = 10.0
_MOST_DIFFERENCE = 3.0
"""Mean grey levels. Two sound filters differ by about one, and a wrong colour range by ten."""
_HALF_A_MILLISECOND = 0.0005


def read_file(
    path: Path, sizes: Sequence[Preprocessing], report: Report = warn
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
            pipeline = _decoding(Camera(path.name), source, first, sizes)
            with closing(read_pipeline(pipeline, _PATIENCE, live=False)) as frames:
                for frame in frames:
                    if not count:
                        _require_alike(frame, first, sizes)
                    update(count := count + 1, index.count)
                    time = frame.time
                    yield frame
        if count >= index.count:
            return
        raise ConnectionError(f"it gave {count} of {index.count} frames")
    except (ConnectionError, MachineError) as error:
        _note_fallback(str(path), error)
    with closing(read_frames(path, report=report, bit_depth=sizes[0].bit_depth)) as frames:
        yield from (frame for frame in frames if frame.time > time + _HALF_A_MILLISECOND)


class RtspReader:
    """It keeps to the hardware if that has once given a frame, and otherwise to FFmpeg."""

    def __init__(
        self, camera: FFmpegCamera, sizes: Sequence[Preprocessing], is_alive: Callable[[], None]
    ) -> None:
        """`is_alive` is called when the camera has answered, since the pipeline must then connect anew."""
        self._camera, self._sizes, self._is_alive = camera, sizes, is_alive
        self._works: bool | None = None

    def connect(self, patience: float, stopped: Event | None = None) -> Generator[VideoFrame, None, None]:
        camera, depth = self._camera, self._sizes[0].bit_depth
        if self._works is not False:
            with closing(read_stream(camera, patience, depth)) as frames:
                first = next(frames)
            self._is_alive()
            location = quote(camera.address, safe=":/?&=@%+,;[]")
            source = f'rtspsrc location="{location}" protocols=tcp latency=0 ! application/x-rtp,media=video'
            try:
                pipeline = _decoding(camera, source, first, self._sizes, NEWEST_ONLY)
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


def scaled(camera: GStreamerCamera, sizes: Sequence[Preprocessing]) -> GStreamerCamera:
    """A CSI camera's frames are shrunk before they leave the GPU's memory. Any other stays as it is."""
    changes = {SCALER: (SCALER, BEST_FILTER), RGBA: (_caps(camera.size, sizes),)} if camera.size else {}
    words = (new for word in camera.pipeline for new in changes.get(word, (word,)))
    return replace(camera, pipeline=tuple(words))


def _decoding(
    camera: Camera, source: str, first: VideoFrame, sizes: Sequence[Preprocessing], ending: str = ""
) -> GStreamerCamera:
    if not first.is_ordinary:
        raise ConnectionError("its frames are rotated, interlaced, or not in 8-bit 4:2:0")
    words = f"{source} ! parsebin ! {DECODER} ! {SCALER} {BEST_FILTER} ! {_caps(first.size, sizes)} {ending}"
    return GStreamerCamera(camera.name, camera.secrets, tuple(words.split()), first.size)


def _caps(size: Size, sizes: Sequence[Preprocessing]) -> str:
    """Twice what the model needs, so that the last step is the preprocessing's own filter."""
    height, width = (2 * side for side in resized_size(size, nearest(sizes, size)))
    height, width = (height, width) if height <= size[0] and width <= size[1] else size
    return f"{RGBA},width={width},height={height},pixel-aspect-ratio=1/1"


def _require_alike(frame: VideoFrame, wanted: VideoFrame, sizes: Sequence[Preprocessing]) -> None:
    preprocessing = nearest(sizes, wanted.size)
    size = resized_size(wanted.size, preprocessing)[::-1]
    ours, theirs = (
        np.asarray(each.shrunk_for(preprocessing).resize(size), float) for each in (frame, wanted)
    )
    if (difference := np.abs(ours - theirs).mean()) > _MOST_DIFFERENCE:
        raise ConnectionError(f"its first frame is {difference:.1f} grey levels from FFmpeg's")


def _note_fallback(name: str, error: ConnectionError | MachineError) -> None:
    reason = error.cause.rstrip(".") if isinstance(error, MachineError) else error
    warn(f"FFmpeg decodes {name} on the CPU, in place of the Jetson's hardware: {reason}.")
