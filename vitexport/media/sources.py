"""Whatever a caller passes becomes a frame or a video here. Nothing further on asks what it was."""

import math
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitexport.bundle import Pixels, Preprocessing, Size
from vitexport.errors import InputError, warn
from vitexport.media import bands, images, jetson
from vitexport.media.bands import Picture
from vitexport.media.clips import first_frame, note_if_short, padded
from vitexport.media.frames import EXACT, Fast, Frame, VideoFrame
from vitexport.media.kinds import File, file_of
from vitexport.media.preprocess import require_rgb, sample_of
from vitexport.media.video.reading import Index, Report, is_video, read_frames

T = TypeVar("T")


class Still(Frame):
    """Its content is a picture, or a function that decodes it exactly and is called once."""

    def read(self, preprocessing: Preprocessing | None = None, fast: Fast = EXACT) -> Picture:
        if callable(self._content):
            self._content = self._content()
        return self._content

    def _measure(self) -> Size:
        return self.read().size[::-1]


class _Jpeg(Frame):
    """A file whose size is known from its header, so that it can be shrunk as it is decoded."""

    def read(self, preprocessing: Preprocessing | None = None, fast: Fast = EXACT) -> Picture:
        return images.read_image(self._content, shrink_for=preprocessing if fast.photos else None)

    def _measure(self) -> Size:
        with self._content.open("rb") as file, Image.open(file, formats=["JPEG"]) as image:
            return images.upright_size(image)


@dataclass(frozen=True)
class Video:
    content: File | Sequence[Any]
    """A file, or images that have not been opened yet, since few of them may be used."""
    source: str | None = None


class Reader:
    def __init__(self, sizes: Sequence[Preprocessing], fast: Fast = EXACT, *, bgr: bool = False) -> None:
        """`sizes` has the preprocessing for each input size. They agree on all that is asked of them here."""
        self.sizes, self.preprocessing, self.fast, self.bgr = sizes, sizes[0], fast, bgr
        self._loading = Lock()

    def open(self, given: Any, *, takes_arrays: bool = True) -> Frame | Video:
        """With `takes_arrays`, a list, or an array with a fourth axis, is a video's frames."""
        if file := file_of(given):
            source = _name(given, file)
            return Video(file, source) if is_video(file) else self._from_file(file, source)
        if not (takes_arrays and (isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4)):
            return self.frame(given, self.bgr)
        if not len(given):
            raise InputError("The video has no frames.", "Pass at least one.")
        return Video(given)

    def frame(self, given: Any, bgr: bool = False) -> Frame:
        """For what must be one image, which is not decoded yet. `bgr` is an array's order, in OpenCV."""
        if isinstance(given, np.ndarray):
            return self._from_array(given, bgr)
        if isinstance(given, Image.Image):
            return Still(partial(self._from_pillow, given))
        if file := file_of(given):
            return self._from_file(file, _name(given, file))
        import av

        if not isinstance(given, av.VideoFrame):
            raise images.not_an_image(given)
        time = given.time if given.pts is not None and given.time_base else math.nan
        return VideoFrame(given, time, bit_depth=self.preprocessing.bit_depth)

    def frames(self, video: Path, report: Report = warn) -> Generator[VideoFrame, None, None]:
        require_rgb(video, self.preprocessing)
        if self.fast.in_hardware:
            return jetson.read_file(video, self.preprocessing.bit_depth, report)
        return read_frames(video, report=report, bit_depth=self.preprocessing.bit_depth)

    def clips(
        self,
        opened: Frame | Video,
        places: Sequence[float],
        keep: Callable[[Frame], T],
        every: int = 1,
        report: Report | None = warn,
    ) -> Iterator[list[T]]:
        """The clips at those places, from 0 to 1, of which no two are the same. An image is held for one.

        `keep` gets each frame as it is decoded: at their full size, a clip of 4K frames takes a gigabyte.
        """
        length, stride = self.preprocessing.frames or 1, self.preprocessing.frame_stride * every
        if isinstance(opened, Frame):
            yield [keep(opened)] * length
            return
        content = opened.content
        if isinstance(content, File):
            index = Index(content, report=report, bit_depth=self.preprocessing.bit_depth)
            name, count, read = str(content), index.count, partial(index.read, keep=keep)
        else:
            name, count, read = "The video", len(content), partial(self._read, content, keep=keep)
            stride = 1 if count == length else stride  # That many are a clip already.
        if report:
            note_if_short(name, len(range(0, count, stride)), length)
        for first in dict.fromkeys(first_frame(count, length, stride, place) for place in places):
            yield padded(read(first, length, stride), length)

    def _read(
        self, given: Sequence[Any], start: int, count: int, stride: int, keep: Callable[[Frame], T]
    ) -> list[T]:
        return [keep(self.frame(each, self.bgr)) for each in given[start::stride][:count]]

    def _from_file(self, file: File, source: str | None) -> Frame:
        if self.preprocessing.takes_bands or images.is_array_file(file):
            return Still(partial(images.read_bands, file, self.preprocessing), source)
        if self.fast.photos:
            with suppress(Exception):  # Decoding will say what is wrong. A look at a pipe would use it up.
                if file.is_file() and (jpeg := _Jpeg(file, source)).size:
                    return jpeg
        return Still(partial(images.read_image, file, self.preprocessing.bit_depth), source)

    def _from_pillow(self, image: Image.Image) -> Picture:
        with self._loading:  # It may be listed twice, and Pillow cannot load it from two threads.
            if self.preprocessing.takes_bands:
                return bands.from_image(image, self.preprocessing, "The image")
            return images.to_rgb(image, bit_depth=self.preprocessing.bit_depth)

    def _from_array(self, array: NDArray[Any], bgr: bool) -> Frame:
        is_bytes = array.dtype == np.uint8
        if self.preprocessing.takes_bands or (self.preprocessing.channels == 1 and not is_bytes):
            return Still(partial(bands.to_bands, array, self.preprocessing))
        if self.fast.arrays and is_bytes and array.shape[2:] == (3,) and array.size:
            import av

            order = "bgr24" if bgr else "rgb24"
            return VideoFrame(av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(array), order))
        return Still(partial(images.to_rgb, array, bgr=bgr))


def read_clip(
    file: File, preprocessing: Preprocessing, place: float = 0.5, fast: Fast = EXACT
) -> list[Picture]:
    """A video's clip at that place, from 0 to 1. An image is held for a whole clip."""
    reader, read = Reader([preprocessing], fast), methodcaller("read", preprocessing, fast)
    return next(reader.clips(reader.open(file), [place], read, report=None))


def read_rgb(file: File, preprocessing: Preprocessing) -> Image.Image:
    """An image, or a video's middle frame, even for a model of clips."""
    return bands.as_rgb(read_clip(file, preprocessing.model_copy(update={"frames": None}))[0])


def read_sample(path: Path, preprocessing: Preprocessing) -> Pixels:
    return sample_of(read_clip(path, preprocessing), preprocessing)


def _name(given: Any, file: File) -> str | None:
    """By which a prediction knows it. A path stays as it was written."""
    return os.fspath(given) if isinstance(file, Path) else file.source
