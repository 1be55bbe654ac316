"""Video files, decoded one upright frame at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from vitexport import progress
from vitexport.errors import InputError, first_line, warn

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .ts .mts .m2ts .wmv .flv .3gp .ogv .h264 .y4m".split()  # noqa: SIM905
)
_CUT_OFF_SECONDS = 1.0


@dataclass(frozen=True)
class Frame:
    image: Image.Image
    time: float
    """Seconds since the first frame."""


def read_frames(path: Path) -> Iterator[Frame]:
    """Every frame. A file that breaks off gives what it has, with a warning."""
    import av  # It loads all of FFmpeg, which pictures do not need.

    count, time, expected, fault = 0, 0.0, None, None
    try:
        # An absolute path cannot pass for a URL, and the list keeps a playlist from fetching one.
        with (
            av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as container,
            progress.task(f"Reading {path.name}") as update,
        ):
            if not container.streams.video:
                raise InputError(f"{path} has no video stream.", "Pass a picture or a video.")
            expected = _duration(container)
            for frame in _decode(container):
                count, time = count + 1, frame.time
                update(round(time * 1000), round(expected * 1000) if expected else None)
                yield frame
    except (av.FFmpegError, OSError) as error:
        fault = first_line(error)
    if count == 0:
        raise InputError(f"{path} cannot be read: {fault or 'it has no frames'}.", "Check that it plays.")
    slack = _CUT_OFF_SECONDS + time / max(count - 1, 1)
    if fault or (expected and count > 1 and time < expected - slack):
        warn(f"{path} breaks off after {count} frames, at {time:.2f} s.")


def _duration(container: "InputContainer") -> float | None:
    stream = container.streams.video[0]
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    # With sound beside it, the container's length need not be the picture's.
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else None


def _decode(container: "InputContainer") -> Iterator[Frame]:
    stream = container.streams.video[0]
    rate = float(stream.guessed_rate or 25)
    pixel_shape = float(stream.sample_aspect_ratio or 1)
    start = None
    for index, frame in enumerate(container.decode(stream)):
        time = index / rate if frame.pts is None else frame.time  # Raw streams have no clock.
        start = time if start is None else start
        yield Frame(_as_shown(frame, pixel_shape), time - start)


def _as_shown(frame: "VideoFrame", pixel_shape: float) -> Image.Image:
    image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    if pixel_shape != 1:
        image = image.resize((max(1, round(image.width * pixel_shape)), image.height))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
