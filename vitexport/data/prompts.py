"""The texts that a zero-shot model's classes are made from."""

from collections import Counter
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from vitexport.bundle.reading import StrPath
from vitexport.data.text import read_text
from vitexport.errors import InputError

MAX_PROMPTS = 25_000


def read_prompts(given: StrPath | Sequence[str]) -> tuple[str, ...]:
    """A file has one on each line, whatever commas are in it."""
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
