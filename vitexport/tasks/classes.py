"""The classes that a user names, among a model's labels."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from vitexport.errors import InputError, opt
from vitexport.phrases import first_few

Classes = str | Iterable[str]
"""Names, any of which may be several with commas between them."""


def find_classes(labels: Sequence[str], given: Classes) -> set[int]:
    """A name is a whole label in any letter case, or failing that one of a label's synonyms."""
    whole: dict[str, list[int]] = {}
    synonyms: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        whole.setdefault(_folded(label), []).append(index)
        for name in label.split(","):
            synonyms.setdefault(_folded(name), []).append(index)
    known, found = synonyms | whole, set()
    for text in map(str, given if isinstance(given, Iterable) and not isinstance(given, str) else [given]):
        for name in filter(str.strip, [text] if _folded(text) in known else text.split(",")):
            if (key := _folded(name)) not in known:
                near = [each for each in known if f" {key} " in f" {each} "] + get_close_matches(key, known)
                names = list(dict.fromkeys(repr(labels[known[each][0]]) for each in near))[:3]
                fix = (
                    f"The nearest: {first_few(names)}"
                    if near
                    else f"It has {first_few([*map(repr, labels)])}"
                )
                raise InputError(f"The model has no class {name.strip()!r}.", f"{fix}.")
            found.update(known[key])
    if not found:
        raise InputError(f"{opt.classes} names no class.", "Name those to keep, or leave it out.")
    return found


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())
