"""Text files, however they were saved."""

import codecs
import csv
import re
from pathlib import Path

from vitexport.errors import InputError, first_line, warn

MAX_BYTES = 256 << 20
SEPARATORS = "\t;,|"
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_LEGACY = ["cp1251", "gb18030", "cp932", "cp949", "big5", "cp1253", "cp1255", "cp1256", "euc_jp", "koi8_r"]


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MB.", "Name a text file of labels or paths.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}.", "Check the path.") from error
    try:
        text = _decode(data, path)
    except UnicodeDecodeError:
        text = "\0"
    if re.search(r"[\x00-\x08]", text):
        raise InputError(f"{path} is not a text file.", "Save it as text or CSV, in UTF-8.")
    return text


def lines_of(text: str) -> list[str]:
    """Without blank rows, such as a spreadsheet's `,,`, or Excel's `sep=;` line."""
    lines = (line.strip() for line in re.split("[\r\n]+", text))
    return [line for line in lines if line.strip(f'{SEPARATORS} "\x1a') and not re.fullmatch("sep=.?", line)]


def cells_of(line: str, separator: str) -> list[str]:
    """Without the empty cells at the end."""
    try:
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error:  # A cell of over 128 kB.
        return [line]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells


def _decode(data: bytes, path: Path) -> str:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return data.decode(encoding)
    if b"\0" in data:  # UTF-16 without its mark: the zeros are the high bytes of ASCII.
        return data.decode("utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        encoding = _guess(data)
    warn(f"{path} is not UTF-8, and was read as {encoding}. If names look wrong, save it as UTF-8.")
    return data.decode(encoding, errors="replace")


def _guess(data: bytes) -> str:
    """Western text has its accents one or two at a time, and is too little for statistics to go on."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", data)]
    if sum(runs) < 1.5 * len(runs):
        return "cp1252"
    from charset_normalizer import from_bytes

    for guess in from_bytes(data, cp_isolation=_LEGACY):
        # Chinese also decodes as Korean, but then as a mix of Hangul and ideographs that nobody writes.
        if guess.encoding != "cp949" or not re.search("[\u4e00-\u9fff]", str(guess)):
            return guess.encoding
    return "cp1252"
