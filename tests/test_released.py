"""What programs written against a released main rely on. Lines are added to released.txt, never changed."""

import dataclasses
import inspect
from pathlib import Path

import pydantic
from typer.main import get_command

import vitexport
from vitexport.cli.app import app

HERE = Path(__file__).parent


def arguments(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.kind is each.VAR_KEYWORD:  # It moves up as keywords are added, which no caller can tell.
            yield from (f"{name}({earlier}, {each.name})" for earlier in range(place + 1))
        # One that was required may gain a default.
        for ending in {default, ""}:
            yield f"{name}({'*' if each.kind is each.KEYWORD_ONLY else place}, {each.name}{ending})"


def members(kind):
    if issubclass(kind, pydantic.BaseModel):
        yield from (f"{kind.__name__}.{name}" for name in kind.model_fields)
    elif dataclasses.is_dataclass(kind):
        yield from (
            f"{kind.__name__}.{each.name}" for each in dataclasses.fields(kind) if each.name[0] != "_"
        )
        properties = inspect.getmembers(kind, lambda member: isinstance(member, property))
        yield from (f"{kind.__name__}.{name}" for name, _ in properties)
    else:
        yield kind.__name__
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name[0] != "_":
                yield from arguments(f"{kind.__name__}.{name}", method)


def surface(public):
    for name, value in public.items():
        yield from members(value) if inspect.isclass(value) else arguments(name, value)
    for name, command in get_command(app).commands.items():
        options = (each for each in command.params if each.param_type_name == "option")
        yield from (
            f"vitexport {name} {flag}" for each in options for flag in (*each.opts, *each.secondary_opts)
        )


def test_every_released_name_argument_and_flag_is_still_there():
    present = set(surface({name: getattr(vitexport, name) for name in vitexport.__all__}))
    assert set((HERE / "released.txt").read_text().splitlines()) - present == set()
