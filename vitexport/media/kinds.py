"""Opening a file, on disk or in memory, and whether it is an image, a video or neither.

Pillow and FFmpeg are asked: there is no list of formats. A file that neither can open goes by its name, so
that a broken one is reported and a README is not.
"""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

from PIL import Image

from vitexport.errors import InputError, MachineError
from vitexport.extras import require

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream


Kind = Literal["image", "video", "playlist", "array"]

MAX_PIXELS = 150_000_000
MAX_VALUES = 500_000_000
"""In all of an image's bands."""
_SUFFIXES = {
    ".npy": (0, (b"\x93NUMPY",)),
    ".tif": (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
    ".heic": (4, (b"ftypheic", b"ftypheix")),
}
"""The formats that Pillow alone does not read, each with where its signature is."""
_SIGNATURE_BYTES = 12
HEIF_SUFFIXES = (".heic", ".heif")
_NOT_DECODED = ("EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC")
"""Pillow knows these by sight, but has no decoder for them, or would run another program.

IPTC wraps any format, so one of the others too.
"""
_MOSTLY_AUDIO = (".m4a", ".m4b", ".wma", ".ogg")
_PLAYLISTS = ("hls", "dash", "concat", "imf")
_TEXT_CODECS = ("ansi", "bintext", "xbin", "idf")
"""FFmpeg would play a text file as a scrolling terminal."""
_MARGIN = 128
"""Decoders round a frame up to whole blocks."""
_FULL_HD = (1920 + _MARGIN) * (1080 + _MARGIN)
"""A browser's recording starts small, and grows to this."""
_COVER_ART = 0x400
"""FFmpeg's mark on a stream that is only an audio file's cover."""


@dataclass(frozen=True, eq=False)
class Encoded:
    """A file in memory. It has those of a path's methods that the readers call, so they take either."""

    content: bytes = field(repr=False)
    source: str | None = None
    """Only ever shown: it may be a stranger's text."""
    max_pixels: int = MAX_PIXELS

    def __str__(self) -> str:
        return self.source or "The data"

    @property
    def suffix(self) -> str:
        found = (name for name, (at, marks) in _SUFFIXES.items() if self.content.startswith(marks, at))
        return next(found, "")

    def is_file(self) -> bool:
        return True

    def open(self, mode: str = "rb") -> BinaryIO:
        return io.BytesIO(self.content)


File = Path | Encoded


def file_of(given: Any) -> File | None:
    """For a path, a file's bytes or an open file."""
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if isinstance(given, bytes | bytearray | memoryview):
        return Encoded(bytes(given))
    if not callable(getattr(given, "read", None)):
        return given if isinstance(given, Encoded) else None
    if getattr(given, "closed", False):
        raise InputError(f"This {type(given).__name__} is closed.", "Pass it while it is open.")
    with suppress(AttributeError, OSError):  # From its start, as Pillow reads one. A pipe has none.
        given.seek(0)
    if isinstance(given, io.TextIOBase) or not isinstance(content := given.read(), bytes):
        raise InputError(
            f"This {type(given).__name__} does not give bytes.", "Open the file in binary mode, with 'rb'."
        )
    name = getattr(given, "name", None)
    return Encoded(content, os.fspath(name) if isinstance(name, str | os.PathLike) else None)


def true_suffix(file: File) -> str:
    """Of those few formats, whatever it is called. A pipe is not looked at, which would use it up."""
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        return Encoded(stream.read(_SIGNATURE_BYTES)).suffix


def size_of(file: File) -> int:
    return len(file.content) if isinstance(file, Encoded) else file.stat().st_size


def max_pixels(file: File) -> int:
    return file.max_pixels if isinstance(file, Encoded) else MAX_PIXELS


def too_large(file: File) -> InputError:
    return InputError(f"{file} has more than {max_pixels(file):,} pixels.", "Scale it down first.")


def kind_of(path: File) -> Kind | None:
    if isinstance(path, Encoded):
        return kind_by_name(f"any{path.suffix}") if path.suffix else _by_content(path, is_named=True)
    named = kind_by_name(path.name)
    # FFmpeg has its say when the file is read. Probing each of a data set takes long.
    if named in ("video", "array"):
        return named
    try:
        status = path.stat()
    except (OSError, ValueError):
        return named
    if not stat.S_ISREG(status.st_mode):  # Probing would use up a pipe.
        return named
    return _remembered(path.absolute(), status.st_size, status.st_mtime_ns) or named


def kind_by_name(name: str) -> Kind | None:
    return _by_suffix(os.path.splitext(name)[1].lower())  # noqa: PTH122 (it may be any text)


def _pillow_formats() -> list[str]:
    Image.init()
    has_heif()
    return [name for name in Image.ID if name not in _NOT_DECODED]


@cache
def has_heif() -> bool:
    """If the extra is installed, this also gives Pillow its plugin."""
    try:
        require("pillow_heif", extra="heic").register_heif_opener()
    except MachineError:
        return False
    return True


@contextmanager
def open_image(path: File) -> Iterator[Image.Image]:
    """Only its header has been read."""
    try:
        with path.open("rb") as file, Image.open(file, formats=_pillow_formats()) as image:
            if image.width * image.height > max_pixels(path):
                raise too_large(path)
            yield image
    except Image.DecompressionBombError as error:
        raise too_large(path) from error


def is_still(container: "InputContainer") -> bool:
    """Whether FFmpeg has opened it as one whole image, such as DPX or OpenEXR."""
    return container.format.name == "image2" or container.format.name.endswith("_pipe")


@contextmanager
def open_stream(path: File) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    import av  # It loads all of FFmpeg, which most images do not need.

    # An absolute path cannot pass for a URL, and the list keeps a playlist from fetching one.
    options = {"protocol_whitelist": "file", "pattern_type": "none"}
    if isinstance(path, Encoded):  # It may come from a stranger, so it may not name a file either.
        options |= {"protocol_whitelist": "none", "max_pixels": str(path.max_pixels)}
    with (
        path.open("rb") if isinstance(path, Encoded) else nullcontext(str(path.absolute())) as source,
        av.open(source, "r", options=options, metadata_errors="replace") as container,
    ):
        videos = (each for each in container.streams.video if not each.disposition.value & _COVER_ART)
        if (stream := next(videos, None)) is None:
            raise InputError(f"{path} has no video stream.", "Pass an image or a video.")
        if stream.codec_context is None:
            raise InputError(f"FFmpeg has no decoder for {path}.", "Convert it to H.264 or PNG.")
        stream.codec_context.options = {"max_pixels": str(largest_frame(path, stream))}
        yield container, stream


def largest_frame(path: File, stream: "VideoStream") -> int:
    """In pixels. A video's frames may grow, but one in memory has been given room by its header's size."""
    stated = (stream.width + _MARGIN) * (stream.height + _MARGIN)
    return min(max(stated, _FULL_HD), path.max_pixels) if isinstance(path, Encoded) else max_pixels(path)


@lru_cache(maxsize=256)
def _by_suffix(suffix: str) -> Kind | None:
    if suffix == ".npy":
        return "array"
    if suffix in HEIF_SUFFIXES or Image.registered_extensions().get(suffix) in _pillow_formats():
        return "image"
    if not (suffix.isascii() and suffix[1:].isalnum()) or suffix in _MOSTLY_AUDIO:
        return None
    import av

    # FFmpeg says what it would write under such a name. Nothing is written.
    sink = io.BytesIO()
    sink.name = f"any{suffix}"
    with suppress(ValueError, av.FFmpegError), av.open(sink, "w") as container:
        if container.format.name in ("image2", *_PLAYLISTS):
            return "image" if container.format.name == "image2" else "playlist"
        return None if container.default_video_codec in ("none", "png") else "video"  # PNG is for cover art.
    return None


@lru_cache(maxsize=1 << 16)
def _remembered(path: Path, size: int, changed: int) -> Kind | None:
    """The size and time are there to renew the cache."""
    return _by_content(path, is_named=kind_by_name(path.name) is not None)


def _by_content(path: File, *, is_named: bool) -> Kind | None:
    """Where it `is_named` as an image, what begins as a JPEG is taken for one."""
    try:
        if true_suffix(path) in (".tif", ".heic"):
            return "image"
        with open_image(path) as image:
            seen = image.format
    except InputError:  # It is too large.
        return "image"
    except Exception:  # Each of Pillow's plugins fails in its own way on what is not its format.
        seen = None
    # Motion JPEG begins as one JPEG does.
    if seen and (seen != "JPEG" or is_named):
        return "image"
    import av

    with suppress(av.FFmpegError, OSError, InputError), open_stream(path) as (container, stream):
        name = container.format.name
        if stream.codec_context.name in _TEXT_CODECS or not stream.width:
            return None
        if name in _PLAYLISTS:
            return "playlist"
        if "mif1" in container.metadata.get("compatible_brands", ""):  # HEIF, which is built as MP4 is.
            return "image"
        if name in ("mjpeg", "jpeg_pipe") and not seen:  # A PDF, or Thumbs.db, has JPEGs inside it.
            return None
        if seen or is_still(container):
            packets = (packet for packet in container.demux(stream) if packet.size)
            return "video" if len(list(islice(packets, 2))) > 1 else "image"
        return "video"
    return "image" if seen else None
