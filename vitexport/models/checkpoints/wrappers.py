"""What training puts around a model or its parts: in the module, and in the keys of its weights."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from torch import Tensor, nn

from vitexport.errors import InputError

_INNER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
"""Under which torch.compile and activation checkpointing hold what they wrap."""
_IN_KEYS = re.compile(rf"(?<![^.])({'|'.join(_INNER_NAMES)}|module|_fsdp_wrapped_module|_forward_module)\.")


def outermost_removed(module: nn.Module) -> nn.Module:
    """Out of torch.compile and DataParallel, which cannot be traced. Nothing is changed."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return outermost_removed(module.module)
    inner = next((child for name, child in module.named_children() if name in _INNER_NAMES), None)
    return module if inner is None else outermost_removed(inner)


def unwrapped(module: nn.Module) -> nn.Module:
    """The same at every depth, in place."""
    module = replace_everywhere(module, outermost_removed)
    for each in module.modules():
        vars(each).pop("_compiled_call_impl", None)  # Module.compile() wraps nothing, and sets this.
    return module


def replace_everywhere(module: nn.Module, replacement: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """From the outside in, and in place."""
    module = replacement(module)
    # named_children() would give a layer that is used twice only once.
    for name, child in list(module.named_modules(remove_duplicate=False)):
        if name and "." not in name and (new := replace_everywhere(child, replacement)) is not child:
            setattr(module, name, new)
    return module


def plain_keys(keys: Collection[str]) -> dict[str, str]:
    """Each key without the wrappers' names in it, unless it would then be another's."""
    plain = {key: _IN_KEYS.sub("", key) for key in keys}
    counts = Counter(plain.values())
    return {key: name if counts[name] == 1 else key for key, name in plain.items()}


def without_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return with_keys(tensors, lambda key: key.removeprefix(prefix))


def with_keys(tensors: Mapping[str, Tensor], rename: Callable[[str], str]) -> dict[str, Tensor]:
    """No tensor takes another's place, as a wrapper's own head would take its backbone's."""
    sources: dict[str, str] = {}
    for key in tensors:
        first = sources.setdefault(rename(key), key)
        # A wrapper may hold one layer under two names.
        if first != key and not tensors[first].equal(tensors[key]):
            raise InputError(
                f"The checkpoint has both {first} and {key}, and the model has a place for only one.",
                "Export the whole of what was trained, as file.py:callable.",
            )
    return {name: tensors[key] for name, key in sources.items()}
