"""What programs written against a released main rely on. Lines are added to released.txt, never changed."""

import dataclasses
import inspect
import pickle
from pathlib import Path

import numpy as np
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


# Each is load("format_1", precision="int8"), pickled with that relative path: by e148a84, and since.
PICKLES = (
    b"\x80\x04\x8c\x17vitexport.pipeline.load\x8c\x06Reload\x93)\x81}(\x8c\x04path\x8c\x07pathlib"
    b"\x8c\tPosixPath\x93\x8c\x08format_1\x85R\x8c\x0bfingerprint\x8c@%b\x8c\x05stage"
    b"\x8c\x18vitexport.runtime.choice\x8c\x05Stage\x93\x8c\x04int8\x8c\x03cpu\x89\x87\x81"
    b"\x8c\x07threadsNub)R.",
    b"\x80\x04\x8c\tfunctools\x8c\x07partial\x93\x8c\x12vitexport.api.load\x8c\x06reload\x93\x94\x85R(h\x00("
    b"\x8c\x08format_1\x8c@%b\x8c\x04int8\x8c\x03cpu\x89Nt}Ntb)R.",
)
FINGERPRINT = b"9e7eb03bed822daa5e258a08113fc2bb6dc684babc90830ac58a797e3068dd23"


def test_a_predictor_pickled_by_a_release_loads(monkeypatch):
    monkeypatch.chdir(HERE / "bundle")
    fresh = vitexport.load("format_1", precision="int8")
    sample = np.full((40, 40, 3), 90, np.uint8)
    for pickled in PICKLES:
        with pickle.loads(pickled % FINGERPRINT) as model:
            assert (model.how, model.predict(sample)) == (fresh.how, fresh.predict(sample))
