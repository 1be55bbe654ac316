"""`file.py:callable`: a class or function that makes the model with no arguments, or the model itself."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from importlib import invalidate_caches, util
from pathlib import Path
from types import ModuleType

from torch import nn

from vitexport.bundle.records import Weights
from vitexport.errors import InputError, first_line, opt, warn
from vitexport.models.checkpoints import state
from vitexport.models.checkpoints.wrappers import unwrapped
from vitexport.models.request import Request
from vitexport.models.sources import from_module
from vitexport.models.torch_model import TorchModel, seeded, users_line

_PACKAGE = "_vitexport_user"
"""The file's folder, as a package, so that `from .layers import` works too."""


def load(request: Request) -> TorchModel:
    with seeded():
        module = unwrapped(_make(Path(request.source.name), request.source.callable_name))
    if request.checkpoint:
        checkpoint, weights = state.open_checkpoint(request)
        state.load_strictly(module, checkpoint.tensors, request)
    elif request.random_weights:
        weights = Weights(origin="random")
    else:
        weights = Weights(origin="module")
        warn(f"The weights are whatever {request.source.callable_name} gives. {opt.checkpoint} loads others.")
    return from_module.describe(module, weights, request)


@contextmanager
def importable(file: Path) -> Iterator[None]:
    """Imports beside the file work for as long as the model is in use, and leave nothing behind.

    Otherwise the next file's `import layers` would get this one's.
    """
    top = next((folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent)
    folders = list(dict.fromkeys((file.parent, top, Path.cwd())))
    modules, path, arguments, no_bytecode = set(sys.modules), sys.path, sys.argv, sys.dont_write_bytecode
    sys.path, sys.argv, sys.dont_write_bytecode = [*map(str, folders), *path], [str(file)], True
    invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):  # Its prints are not results.
            yield
    finally:
        sys.path, sys.argv, sys.dont_write_bytecode = path, arguments, no_bytecode
        for name in set(sys.modules) - modules:
            root = name.partition(".")[0]
            is_local = any((each / root).is_dir() or (each / f"{root}.py").is_file() for each in folders)
            if root == _PACKAGE or (is_local and root not in modules):
                del sys.modules[name]


def _make(file: Path, name: str) -> nn.Module:
    with _running(f"Importing {file}"):
        script = _import(file)
    try:
        made = reduce(getattr, name.split("."), script)
    except AttributeError:
        own = [key for key, it in vars(script).items() if getattr(it, "__module__", "") == script.__name__]
        raise InputError(
            f"{file} has no {name}.", f"It has {', '.join(own) or 'no function or class'}."
        ) from None
    if callable(made) and not isinstance(made, nn.Module):
        with _running(f"Calling {name}()"):
            made = made()
    if not isinstance(made, nn.Module):
        raise InputError(
            f"{name} in {file} gives an object of type {type(made).__name__}.", "It must give an nn.Module."
        )
    return made


def _import(file: Path) -> ModuleType:
    sys.modules[_PACKAGE] = package = ModuleType(_PACKAGE)
    package.__path__ = [str(file.parent)]
    spec = util.spec_from_file_location(f"{_PACKAGE}.{file.stem.replace('.', '_')}", file)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = script = util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


@contextmanager
def _running(step: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:  # It is the user's code, which can raise anything.
        raise InputError(
            f"{step} failed{users_line(error)} with {type(error).__name__}: {first_line(error)}.",
            "The file must import cleanly, and the callable must need no arguments.",
        ) from error
