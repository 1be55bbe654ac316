"""The files that `predict` writes. However a run ends, neither its own nor an earlier file is lost.

Each has a mark, so that only such files are replaced, and none is taken for an input. The mark is in the
content, since names prove nothing and not every file system has extended attributes.
"""

import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from io import FileIO
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import putchunk

from vitexport.atomic import claim
from vitexport.errors import InputError, MachineError, first_line, opt, unwritable, warn
from vitexport.media.video.reading import read_frames

MARK = "Written by vitexport"
_TABLE = "\N{BYTE ORDER MARK}source,time,end,".encode()
_NUMPYS_ARRAY, _ARRAY = (b"\x93NUMPY\1\0" + (size - 10).to_bytes(2, "little") for size in (128, 256))
"""A .npy header has no room for a comment, so its mark is its length: 256 bytes, where numpy takes 128."""
_PNG_HEADER = 33
_END_BYTES = 4096
_VIDEO_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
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


def is_own(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(_END_BYTES)
            file.seek(max(file.seek(0, io.SEEK_END) - _END_BYTES, 0))
            return start.startswith((_TABLE, _ARRAY)) or MARK.encode() in start + file.read()
    except OSError:
        return False


def is_free(path: Path) -> bool:
    """Whether writing there loses nothing but earlier results. An empty file only holds the name."""
    return not path.exists() or (path.is_file() and (not path.stat().st_size or is_own(path)))


def in_the_way(path: Path, outcome: str = "") -> InputError:
    return InputError(
        f"{path} exists, and is not marked as written by vitexport, so it is left as it was.{outcome}",
        f"Choose another name, or replace it with {opt.overwrite(True)}.",
    )


def marked(content: bytes) -> bytes:
    """For the formats whose writers take no comment from us. Any other is returned as it is."""
    if content.startswith(_NUMPYS_ARRAY):
        header, _, values = content[len(_ARRAY) :].partition(b"\n")
        return (_ARRAY + header).ljust(255) + b"\n" + values
    file = io.BytesIO(content)
    if content.startswith(b"\x89PNG"):
        file.seek(_PNG_HEADER)
        putchunk(file, b"tEXt", b"Software\0" + MARK.encode())
        file.write(content[_PNG_HEADER:])
    elif content.startswith(b"PK"):
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = MARK.encode()
    elif content.startswith(b"BM"):  # It has no metadata, and states its own length.
        return content + MARK.encode()
    return file.getvalue()


class OutputFile:
    """It has a visible name from the start, since nothing can be renamed after a kill.

    That is the target's, or if it is taken NAME-2, and then only a whole run replaces the earlier file.
    """

    def __init__(self, target: Path, option: str, overwrite: bool, *, takes_empty: bool = False) -> None:
        """`option` is the one that names it. An empty file may be another run's, which has just begun."""
        self._target, self._overwrite = target, overwrite
        self.has_results = self.is_whole = False
        """For its writer to set. They decide what becomes of it as the block ends."""
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            is_held = takes_empty and target.is_file() and not target.stat().st_size
            self.path = target if is_held else claim(target)
        except OSError as error:
            raise unwritable(target, error, option) from error

    def __enter__(self) -> "OutputFile":
        return self

    def __exit__(self, *_: object) -> None:
        if not self.has_results:
            self.path.unlink(missing_ok=True)
        elif self.path == self._target:
            return
        elif not self.is_whole:
            outcome = f"{self._target} is left as it was. Its results are in {self.path}."
            warn(f"This run was not whole, so {outcome}")
        elif self._overwrite or is_free(self._target):
            self.path.replace(self._target)
        else:
            raise in_the_way(self._target, f" This run's results are in {self.path}.")


def append(file: FileIO, record: bytes) -> None:
    """All of it or none, also on a full disk. Nothing waits in a buffer, where a kill would lose it."""
    start, rest = file.seek(0, 2), memoryview(record)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        with suppress(OSError):
            file.truncate(start)
        raise


class Recording:
    """A video that plays up to wherever its writing stopped, be that by a kill or a full disk."""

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

    if target.suffix.lower() not in _VIDEO_FORMATS or target.is_dir():
        raise InputError(
            f"{target} is not the name of an MP4, MOV or MKV file.", f"Pass {opt.annotate('NAME.mp4')}"
        )
    output, written = OutputFile(target, "annotate", overwrite), None
    path, is_broken_off, kind = output.path, True, _VIDEO_FORMATS[target.suffix.lower()]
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
