"""Embeddings into a .npy file, a row at a time, so that memory does not grow with it."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from io import BytesIO, FileIO
from pathlib import Path
from threading import Event

from numpy.lib.format import write_array_header_1_0

from vitexport.bundle.atomic import replacing
from vitexport.errors import InputError, opt, unwritable
from vitexport.media.authorship import marked
from vitexport.media.output_file import OutputFile, append
from vitexport.tasks.prediction import Prediction


def saving(
    predictions: Iterator[Prediction], target: Path, width: int, stop: Event, is_live: bool, overwrite: bool
) -> Generator[Prediction, None, None]:
    """Each embedding is given its row.

    A camera's rows cannot be had again, so they are in a readable file at every moment. Those of files
    appear at the end, so that a part is not taken for the whole.
    """
    if target.suffix != ".npy" or target.is_dir():
        raise InputError(f"{target} is not the name of a .npy file.", f"Pass {opt.output('NAME.npy')}")
    rows, is_whole, path = _Rows(width), False, target
    try:
        if is_live:
            file = OutputFile(target, "output", overwrite, takes_empty=True)
            try:
                yield from rows.written(predictions, path := file.path)
                is_whole = not (rows.ends_in_error or stop.is_set())
            finally:
                file.settle(has_results=rows.count > 0, is_whole=is_whole)
        else:
            with replacing(target) as partial:
                yield from rows.written(predictions, partial)
                file = OutputFile(target, "output", overwrite, takes_empty=True)
                partial.replace(file.path)
            file.settle(has_results=rows.count > 0, is_whole=not stop.is_set())
    except OSError as error:
        raise unwritable(path, error, "output") from error


class _Rows:
    def __init__(self, width: int) -> None:
        self._width, self.count, self.ends_in_error = width, 0, False

    def written(self, predictions: Iterator[Prediction], path: Path) -> Iterator[Prediction]:
        """The header counts a row only once it is there. numpy passes over any bytes after the last."""
        with FileIO(path, "w") as file:
            append(file, self._header())
            for each in predictions:
                self.ends_in_error = each.error is not None
                if each.embedding is not None:
                    append(file, each.embedding.astype("<f4").tobytes())
                    each, self.count = replace(each, row=self.count), self.count + 1
                    file.seek(0)
                    file.write(self._header())
                yield each

    def _header(self) -> bytes:
        shape = self.count, self._width
        write_array_header_1_0(header := BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
        return marked(header.getvalue())
