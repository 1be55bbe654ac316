"""Self-contained HTML. Every value is escaped, and the pages may load and run nothing."""

import base64
import io
import os
from pathlib import Path

from PIL import Image

from vitexport import __version__
from vitexport.atomic import replacing
from vitexport.errors import InputError
from vitexport.extras import require
from vitexport.report import charts
from vitexport.verify.intervals import interval

MARK = b'<meta name="generator" content="vitexport'
"""Near the top of each of our pages."""


def render(template: str, **values: object) -> bytes:
    jinja2 = require("jinja2", extra="export")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = "{:.1%}".format
    environment.globals |= {"version": __version__, "interval": interval, "charts": charts}
    return environment.get_template(template).render(values).encode(errors="backslashreplace")


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def image_url(image: Image.Image, side: int = 224) -> str:
    image = image.copy()
    image.thumbnail((side, side))
    image.save(content := io.BytesIO(), "jpeg", quality=85)
    return data_url(content.getvalue(), "jpeg")


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK in file.read(1000)


def require_writable(path: Path) -> None:
    """Asked before the slow work. Only an empty file or an earlier page of ours is replaced."""
    require("jinja2", extra="export")
    if path.is_dir():
        raise InputError(f"{path} is a folder.", f"Name a file, such as {path / 'report.html'}.")
    if path.exists() and not (is_ours(path) or (path.is_file() and not path.stat().st_size)):
        raise InputError(f"{path} is not a page of vitexport's, and would be lost.", "Name another file.")
    place = next(each for each in path.absolute().parents if each.exists())
    if not place.is_dir():
        raise InputError(f"{place} is a file, where a folder is needed.", "Choose another place.")
    if not os.access(place, os.W_OK):
        raise InputError(f"Cannot write in {place}.", "Choose another place.")


def write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
