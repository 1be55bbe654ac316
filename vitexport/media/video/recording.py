"""A video file that plays up to wherever its writing stopped, be that by a kill or a full disk."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from vitexport.errors import InputError, MachineError, first_line, opt, warn
from vitexport.media.output_file import MARK, OutputFile
from vitexport.media.video.reading import read_frames

_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
_TICK = Fraction(1, 1000)
_FRAGMENT_MS = 200
# An ordinary MP4 has its index at the end, and is lost without it. A fragment has an index of its own.
_MUXER_OPTIONS = {
    "movflags": "empty_moov+default_base_moof",
    "frag_duration": str(1000 * _FRAGMENT_MS),
    "cluster_time_limit": str(_FRAGMENT_MS),
    "flush_packets": "1",
}
_ENCODER_OPTIONS = {"preset": "veryfast", "tune": "zerolatency", "bf": "0"}
"""No frame waits in the encoder, where a kill would lose it."""


class Recording:
    def __init__(self, container: Any, path: Path) -> None:
        self._container, self._path = container, path
        self.whole_length = 0
        """Of the file after the last write that worked. FFmpeg writes a whole fragment at a time."""
        self._stream: Any = None
        self._stamp = -1
        self.is_whole = False
        """For the writer to set. Only then may it replace an earlier file."""

    def write(self, image: Image.Image, time: float) -> None:
        import av

        if self._stream is None:
            codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
            self._stream = self._container.add_stream(codec, rate=30, options=dict(_ENCODER_OPTIONS))
            # Players want 4:2:0, and that wants even sides.
            self._stream.width, self._stream.height = (side + side % 2 for side in image.size)
            self._stream.pix_fmt = "yuv420p"
            self._stream.time_base = self._stream.codec_context.time_base = _TICK
        frame = av.VideoFrame.from_image(image)
        frame.time_base = _TICK
        frame.pts = self._stamp = max(round(time / _TICK), self._stamp + 1)
        self._container.mux(self._stream.encode(frame))
        with suppress(OSError):
            self.whole_length = self._path.stat().st_size

    def close(self) -> None:
        with self._container:
            if self._stream is not None:
                self._container.mux(self._stream.encode())


@contextmanager
def recording(target: Path, overwrite: bool = False) -> Iterator[Recording]:
    """However the run ends, the frames so far are kept: a camera's cannot be had again."""
    import av

    if target.suffix.lower() not in _FORMATS or target.is_dir():
        raise InputError(
            f"{target} is not the name of an MP4, MOV or MKV file.", f"Pass {opt.annotate('NAME.mp4')}"
        )
    output, written = OutputFile(target, "annotate", overwrite), None
    path, is_broken_off, kind = output.path, True, _FORMATS[target.suffix.lower()]
    with output:
        try:
            container = av.open(str(path.absolute()), "w", kind, container_options=dict(_MUXER_OPTIONS))
            container.metadata["comment"] = MARK
            with closing(Recording(container, path)) as written:
                yield written
            output.is_whole, is_broken_off = written.is_whole, False
        except av.FFmpegError as error:
            with suppress(OSError):  # A full disk may have cut a fragment short, which players refuse.
                os.truncate(path, written.whole_length if written else 0)
            cause = f"Cannot write {path}: {first_line(error)}."
            raise MachineError(cause, "Free some disk space.") from error
        finally:
            output.has_results = _plays(path)
            if is_broken_off and path == target and output.has_results:
                warn(f"This run was stopped. What it recorded is in {path}.")


def _plays(path: Path) -> bool:
    with suppress(InputError), closing(read_frames(path, report=None)) as frames:
        return any(frames)
    return False
