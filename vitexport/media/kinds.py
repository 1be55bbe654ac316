"""Whether a file is an image, a video or neither. Pillow and FFmpeg are asked: there is no list of formats.

A file that neither can open goes by its name, so that a broken one is reported and a README is not.
"""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from PIL import Image

from vitexport.errors import InputError, MachineError
from vitexport.extras import require
from vitexport.media.encoded import Encoded, File, max_pixels, true_suffix

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

Kind = Literal["image", "video", "playlist", "array"]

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


def pillow_formats() -> list[str]:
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
    if suffix in HEIF_SUFFIXES or Image.registered_extensions().get(suffix) in pillow_formats():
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
        with path.open("rb") as file, Image.open(file, formats=pillow_formats()) as image:
            seen = image.format
    except Image.DecompressionBombError:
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
