"""The user's own nn.Module: passed in Python, or made by `file.py:callable`."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from importlib import invalidate_caches, util
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from vitexport.bundle import Size, Weights
from vitexport.errors import InputError, as_input_error, first_line, opt, warn
from vitexport.media.transforms import with_channels
from vitexport.models.checkpoints import libraries, peft_adapters, state
from vitexport.models.checkpoints.wrappers import outermost_removed, unwrapped
from vitexport.models.outputs import BareAdapter
from vitexport.models.request import Request
from vitexport.models.sources import from_timm, transformers_modules
from vitexport.models.torch_model import TorchModel, channels_of, seeded, users_line

_DEFAULT_SIZE = (224, 224)
_PACKAGE = "_vitexport_user"
"""The file's folder, as a package, so that `from .layers import` works too."""


def load(module: object, request: Request) -> TorchModel:
    """A copy: the caller's module stays as it is."""
    if not isinstance(module, nn.Module):
        raise InputError(
            f"This {type(module).__name__} is not a model.", "Pass a model's name or an nn.Module."
        )
    with as_input_error(f"{request.source} cannot be copied", "Export it as file.py:callable."):
        copied = unwrapped(copy.deepcopy(outermost_removed(module)))
    return describe(copied, Weights(origin="module"), request)


def describe(module: nn.Module, weights: Weights, request: Request) -> TorchModel:
    """One from timm or transformers is known by its settings. Another states nothing."""
    name, module = str(request.source), peft_adapters.unwrapped(module).cpu().float().eval()
    packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    has_settings = getattr(module, "pretrained_cfg", None) and hasattr(module, "reset_classifier")
    if "timm" in packages and has_settings and not request.frames:
        return from_timm.describe(name, module, weights, request)
    if "transformers" in packages and hasattr(module, "config"):
        return transformers_modules.describe(name, module, weights, request)
    library = libraries.TORCHVISION if "torchvision" in packages else libraries.T2T
    declared = _declared_size(module)
    preprocessing = library.preprocessing(request.size or declared or _DEFAULT_SIZE)
    channels = request.channels or channels_of(module, preprocessing.size, request.frames)
    preprocessing = with_channels(preprocessing, channels)
    adapter = BareAdapter(module)
    if request.frames:
        clip = {"frames": request.frames, "frame_stride": request.frame_stride or 1}
        preprocessing = preprocessing.model_copy(update=clip)
        adapter.find_frame_axis(torch.zeros(1, *preprocessing.normalised_shape))
    origins = {"size": "the module"} if declared else {}
    model = TorchModel(name, adapter, weights, preprocessing, origins=origins)
    return model.doubting_preprocessing("a bare module")


def _declared_size(module: Any) -> Size | None:
    owners = (module, getattr(module, "patch_embed", None))
    sizes = (getattr(owner, name, None) for owner in owners for name in ("image_size", "img_size"))
    match next(filter(None, sizes), None):
        case int(side):
            return side, side
        case (int(height), int(width)):
            return height, width
    return None


def load_file(request: Request) -> TorchModel:
    """It names a class or function that makes the model with no arguments, or the model itself."""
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
    return describe(module, weights, request)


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


def attribute_of(file: Path, name: str) -> Any:
    with running(f"Importing {file}"):
        script = _import(file)
    try:
        return reduce(getattr, name.split("."), script)
    except AttributeError:
        own = [key for key, it in vars(script).items() if getattr(it, "__module__", "") == script.__name__]
        listing = ", ".join(own) or "no function or class"
        raise InputError(f"{file} has no {name}.", f"It has {listing}.") from None


def _make(file: Path, name: str) -> nn.Module:
    made = attribute_of(file, name)
    if callable(made) and not isinstance(made, nn.Module):
        with running(f"Calling {name}()"):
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
def running(step: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:  # It is the user's code, which can raise anything.
        raise InputError(
            f"{step} failed{users_line(error)} with {type(error).__name__}: {first_line(error)}.",
            "The file must import cleanly, and the callable must need no arguments.",
        ) from error
