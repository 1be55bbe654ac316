"""Which of a detector's classes each of a data set's categories is. Where that is in doubt, it stops."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from vitexport.bundle import Manifest
from vitexport.data.text import plain_name
from vitexport.errors import InputError, opt, warn
from vitexport.phrases import first_few

_VOC_TO_COCO = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
"""Darknet and RT-DETR give COCO's classes these names."""
_NO_CLASS = ("n/a", "background", "noobject")


@dataclass(frozen=True)
class Categories:
    names: Mapping[int, str]
    """By id, in the file's order. Each is empty in a data set that names none."""
    used: Collection[int]
    """The ids that have objects."""
    ignored: Sequence[str]
    """The names that the file says to leave out."""
    file: Path

    def classes(self, manifest: Manifest) -> dict[int, int]:
        """The model's index for each id that has objects and is not left out."""
        if undeclared := sorted(set(self.used) - set(self.names)):
            raise InputError(
                f"There are objects of the category {first_few(list(map(str, undeclared)))}, "
                f"which {self.file} does not list.",
                "List every category there, under the id that its objects have.",
            )
        if not self.used:
            return {}
        ignored = set(map(plain_name, self.ignored))
        wanted = [key for key in sorted(self.used) if plain_name(self.names[key]) not in ignored]
        if manifest.labels and any(self.names.values()):
            found = self._by_name(manifest.labels, wanted)
        else:
            found = self._by_id(len(manifest.class_names), has_labels=bool(manifest.labels))
        kept = {key: found[key] for key in wanted if key in found}
        others = [key for key in sorted(self.used) if key not in kept]
        if not kept:
            raise InputError(
                f"No category in {self.file} is left to measure: it has objects of {self._few(others)}.",
                f"Name them as the model does, such as {manifest.class_names[-1]!r}, or use other data.",
            )
        if others:
            warn(
                f"mAP covers {len(kept)} of the {len(self.used)} categories that have objects. "
                f"These are ignored, or are none of the model's classes: {self._few(others)}."
            )
        return kept

    def _by_id(self, count: int, *, has_labels: bool) -> dict[int, int]:
        """Trainers take ids as they are, or number them anew from 0. The count must rule one of those out."""
        ids, is_named = list(self.names), any(self.names.values())
        lacking = "This bundle has no labels" if is_named else f"{self.file} names no categories"
        spans_the_classes = min(ids) >= 0 and max(ids) == count - 1 and 2 * len(ids) > count
        # With ids 1 to N and one class more, the spare class may be the first or the last.
        if spans_the_classes and sorted(ids) != list(range(1, count)):
            warn(f"{lacking}, so each category's id is taken as the model's own index.")
            return {key: key for key in ids}
        if len(ids) == count and ids == sorted(ids):
            warn(f"{lacking}, so the ids {ids[0]} to {ids[-1]} are taken as its classes 0 to {count - 1}.")
            return {key: index for index, key in enumerate(ids)}
        fixes = ["name the categories, for YOLO with one on each line of a classes.txt"] * (not is_named)
        fixes += [f"export with {opt.labels('FILE')}, which names the {count} classes"] * (not has_labels)
        raise InputError(
            f"{lacking}, and the ids alone do not say which of the model's {count} classes each category is. "
            f"{self.file} has {len(ids)}, from {min(ids)} to {max(ids)}: {self._few(ids)}.",
            f"So that they are matched by name, {', and '.join(fixes)}.",
        )

    def _by_name(self, labels: Sequence[str], wanted: Sequence[int]) -> dict[int, int]:
        fits = self._fits(labels)
        if unclear := [key for key in wanted if len(fits[key]) > 1]:
            raise InputError(
                f"The category {self._few(unclear[:1])} in {self.file} fits the model's classes "
                f"{' and '.join(map(str, fits[unclear[0]]))}.",
                f"Export with {opt.labels('FILE')} so that each class has its own name, and use those there.",
            )
        claimed = {index for indices in fits.values() for index in indices}
        spare = [it for at, it in enumerate(labels) if at not in claimed and _spelling(it) not in _NO_CLASS]
        # If the data has every one of the model's classes, its other categories cannot be misspelt ones.
        if spare and (unknown := [key for key in wanted if not fits[key]]):
            names = [self.names[key] for key in unknown]
            near = [each for name in names for each in get_close_matches(name, spare, 1)]
            lacked = first_few(list(map(repr, dict.fromkeys(near + spare))))
            raise InputError(
                f"{self.file} has categories that the model lacks: {self._few(unknown)}. "
                f"The model has classes that it lacks: {lacked}.",
                "Rename each category that is one of those as the model spells it. To leave out the others, "
                f'list them in the JSON or in data.yaml: "ignore": {json.dumps(names, ensure_ascii=False)}',
            )
        found = {key: fits[key][0] for key in wanted if fits[key]}
        if merged := [key for key, index in found.items() if list(found.values()).count(index) > 1]:
            warn(f"Categories that have the same name count as one: {self._few(merged)}.")
        return found

    def _fits(self, labels: Sequence[str]) -> dict[int, list[int]]:
        """Every class that each category could be. Another spelling counts only for a class that is left."""
        ours = list(map(plain_name, labels))
        theirs = {key: plain_name(name) for key, name in sorted(self.names.items())}
        # Where the two lists are the same, a name that is repeated is told by its place.
        if list(theirs.values()) == ours:
            return {key: [index] for index, key in enumerate(theirs)}
        if max(theirs) == len(ours) - 1 and theirs.items() <= dict(enumerate(ours)).items():
            return {key: [key] for key in theirs}
        taken = set(theirs.values())
        left = [(at, _spelling(name)) for at, name in enumerate(ours) if name not in taken]
        spelt = {key: _spelling(name) for key, name in theirs.items()}
        return {
            key: [at for at, each in enumerate(ours) if each == name]
            or [at for at, each in left if each == spelt[key]]
            for key, name in theirs.items()
        }

    def _few(self, ids: Sequence[int]) -> str:
        return first_few([f"{self.names[it]!r} (id {it})" if self.names[it] else f"id {it}" for it in ids])


def _spelling(name: str) -> str:
    joined = re.sub(r"(?<=\D)[ -]+(?=\D)", "", plain_name(name))
    return _VOC_TO_COCO.get(joined, joined)
