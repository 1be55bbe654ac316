"""Text files: their lines, the rows of those that are tables, and the prompts of a zero-shot model."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from vitexport.bundle import StrPath
from vitexport.errors import InputError, first_line
from vitexport.extras import require

MAX_BYTES = 256 << 20
DELIMITERS = "\t;,|"
_NOT_A_ROW = re.compile(rf'[{DELIMITERS} "\x1a]*|sep=.?|#+ \S.*|#TYPE .*')
MAX_PROMPTS = 25_000


def read_text(path: Path) -> str:
    """Unicode in any form. A legacy code page is refused, since a few names fit many of them."""
    fix = "Save it as UTF-8: in Excel, that is 'CSV UTF-8'."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MB.", "Name a text file of labels or paths.")
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}.", "Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text: see byte {error.start:,}.", fix) from error
    if re.search(r"[\x00-\x08]", text):
        raise InputError(f"{path} is not a text file.", fix)
    return text


def document_of(text: str, path: Path, fix: str) -> Any:
    """JSON or YAML. Every value stays text, so that a class called `no` or `007` keeps its name."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=str, parse_float=str)
    yaml = require("yaml", extra="coco")
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path} is neither JSON nor YAML: {reason:.200}.", fix) from error


def lines_of(text: str) -> list[str]:
    """Without comments, blank rows such as a spreadsheet's `,,`, or Excel's `sep=;` line."""
    lines = (line.strip(" \x1a") for line in re.split("[\r\n]", text))
    return [line for line in lines if not _NOT_A_ROW.fullmatch(line)]


def rows_of(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    """Without the empty cells at their ends."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [[cell.strip() for cell in row] for row in reader]
    except csv.Error:  # A cell of over 128 kB.
        return [[line] for line in lines]
    for row in rows:
        while len(row) > 1 and not row[-1]:
            row.pop()
    return rows


def plain_name(name: str) -> str:
    """As names are compared: `Golden_Retriever` is `golden retriever`, however its accents are stored."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def column_name(title: str) -> str:
    """As titles are compared: `ClassId`, `class-id` and `#CLASS_ID:` are `class id`."""
    return plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", title))


def read_prompts(given: StrPath | Sequence[str]) -> tuple[str, ...]:
    """A zero-shot model's classes. A file has one on each line, whatever commas are in it."""
    is_file = isinstance(given, str | PathLike)
    lines = read_text(Path(given)).splitlines() if isinstance(given, str | PathLike) else map(str, given)
    prompts, where = tuple(filter(None, map(str.strip, lines))), given if is_file else "The list"
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise InputError(
            f"{where} has {len(prompts):,} prompts.",
            f"Write 1 to {MAX_PROMPTS:,}, one a line: a photo of a cat",
        )
    ((commonest, count),) = Counter(prompts).most_common(1)
    if count > 1:
        raise InputError(f"{where} has the prompt {commonest[:60]!r} {count} times.", "Keep one.")
    return prompts
