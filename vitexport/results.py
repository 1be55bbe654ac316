"""Results as the values that JSON has."""

import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any


class Result:
    """The base of what the public functions return."""

    def to_dict(self) -> dict[str, Any]:
        """What its command prints with --json."""
        return plain(self.json_fields())

    def json_fields(self) -> Mapping[str, Any]:
        """Internal: before they are made `plain`."""
        return _fields_of(self)


def plain(content: Any) -> Any:
    """Fields that do not apply are left out, and NaN, which JSON lacks, becomes None."""
    match content:
        case str() | int() | None:
            return content
        case float():
            return float(content) if math.isfinite(content) else None
        case list() | tuple():
            return list(map(plain, content))
        case Mapping():
            return {name: plain(each) for name, each in content.items() if each is not None}
        case os.PathLike():
            return os.fspath(content)
        case Result():
            return content.to_dict()
    return plain(_fields_of(content)) if is_dataclass(content) or hasattr(content, "model_dump") else content


def _fields_of(content: Any) -> dict[str, Any]:
    if is_dataclass(content):
        return {each.name: getattr(content, each.name) for each in fields(content)}
    return content.model_dump()
