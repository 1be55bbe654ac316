"""Finding what `keep_float` names."""

import difflib
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from vitexport.errors import InputError
from vitexport.graph.editing import layer_of
from vitexport.precision.int8.sites import Site, in_groups, layer_at


def module_of(node: ir.Node) -> str:
    """As PyTorch names it: without the part that a rewrite has cut from one layer for q, k and v."""
    return re.sub(r"(qkv|kqv|in_proj)\.[qkv]$", r"\1", layer_of(node))


def is_named(layer: str, names: Sequence[str]) -> bool:
    """A name stands for its module and all inside it, and may have wildcards."""
    return any(fnmatchcase(layer, name) or fnmatchcase(layer, f"{name}.*") for name in names)


def named_nodes(model: ir.Model, names: Sequence[str]) -> set[ir.Node]:
    return {node for node in model.graph if is_named(layer_of(node), names)}


def named_sites(sites: dict[str, Site], names: Sequence[str]) -> list[str]:
    """Layers that share an input, such as q, k and v, go together. So do those of an MLP."""
    named = {
        name
        for name, site in sites.items()
        if any(is_named(each, names) for each in (name, *(layer.name for layer in site.layers)))
    }
    return [name for group in in_groups(sites) if named.intersection(group) for name in group]


def require_known(model: ir.Model, names: Sequence[str]) -> None:
    layers = list(dict.fromkeys(layer_of(node) for node in model.graph if "/" in str(node.name)))
    for name in names:
        # A module that is called twice has a site for each call, as in name#2.
        if not any(is_named(layer, [name.partition("#")[0]]) for layer in layers):
            nearest = difflib.get_close_matches(name, layers, n=1)
            hint = f"Did you mean {nearest[0]}? " if nearest else ""
            products = dict.fromkeys(module_of(node) for node in model.graph if layer_at(node))
            some = ", ".join(list(products)[:5])
            raise InputError(f"The model has no layer {name!r}.", f"{hint}Its first layers are {some}.")
