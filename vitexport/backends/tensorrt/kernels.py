"""A compiled plan's kernels, from TensorRT's inspector or from its build log."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

LOG_HEADING = "Layers:"
"""Of the verbose message that lists them. Its form is not documented."""

_LOG_LINE = re.compile(
    r"Name: (?P<Name>.*?), LayerType: (?P<LayerType>\w+), Inputs: \[(?P<Inputs>|.*?\})\], "
    r"(?:Constants: \[(?P<Constants>|.*?\})\], )?Outputs: \[(?P<Outputs>|.*?\})\], "
    r"(?:.*?TacticName: (?P<TacticName>[^,]*))?(?:.*?Metadata: (?P<Metadata>.*))?"
)
_LOG_TENSOR = re.compile(r"Dimensions: \[([-\d,]*)\].*?Datatype: ([^,}]*)")
_SUBGRAPH = re.compile(r"_myl(\d+)_\d+$")
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?:__\w+)?(?=[\x1e\x1f]|\[ONNX Layer: |\s*$)")
"""A note may follow, such as `__gemm_from_conv1x1`."""


@dataclass(frozen=True)
class Tensor:
    type: str
    """As TensorRT spells it."""
    is_scalar: bool


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str | None = None
    """None where only its name is shown."""
    tactic: str = ""
    inputs: tuple[Tensor, ...] = ()
    constants: tuple[Tensor, ...] | None = None
    """None where they are not listed."""
    outputs: tuple[Tensor, ...] = ()
    nodes: tuple[str, ...] = ()
    """The ONNX nodes that it stands for."""


def from_inspector(information: str | None) -> list[Kernel]:
    """Takes the JSON of TensorRT 10 and 11. The list is empty if it cannot be read."""
    try:
        return list(map(_kernel, json.loads(information or "")["Layers"]))
    except (ValueError, KeyError, TypeError):
        return []


def from_log(message: str) -> list[Kernel]:
    kernels = []
    for line in message.split("\n"):
        if found := _LOG_LINE.match(line):
            layer: dict[str, Any] = found.groupdict()
            for key in ("Inputs", "Constants", "Outputs"):
                layer[key] = None if found[key] is None else _logged_tensors(found[key])
            kernels.append(_kernel(layer))
        elif line.startswith("Name: "):
            kernels.append(Kernel(line))
    return kernels


def first_profile(plan: Sequence[Kernel]) -> Sequence[Kernel]:
    """A batch range's plan lists one profile's kernels after the other's.

    Of the second's, only those that keep a node's name say so, but all end in their own subgraph's number.
    """
    later = [each.name for each in plan if " [profile " in each.name]
    subgraphs = {subgraph for name in later for subgraph in _SUBGRAPH.findall(name)}
    first = [
        each for each in plan if each.name not in later and subgraphs.isdisjoint(_SUBGRAPH.findall(each.name))
    ]
    return first or plan


def _logged_tensors(text: str) -> list[dict[str, object]]:
    return [
        {"Dimensions": [int(side) for side in re.findall(r"-?\d+", sides)], "Datatype": kind}
        for sides, kind in _LOG_TENSOR.findall(text)
    ]


def _kernel(layer: object) -> Kernel:
    if not isinstance(layer, dict):
        return Kernel(str(layer))
    return Kernel(
        name=str(layer.get("Name")),
        kind=str(layer.get("LayerType")),
        tactic=str(layer.get("TacticName") or ""),
        inputs=_tensors(layer.get("Inputs")) or (),
        constants=_tensors(layer.get("Constants")),
        outputs=_tensors(layer.get("Outputs")) or (),
        nodes=tuple(_NODE.findall(str(layer.get("Metadata")))),
    )


def _tensors(listed: object) -> tuple[Tensor, ...] | None:
    if not isinstance(listed, list):
        return None
    return tuple(
        Tensor(
            str(each.get("Datatype") or each.get("Format/Datatype")),
            isinstance(sides := each.get("Dimensions"), list) and all(side == 1 for side in sides),
        )
        for each in listed
        if isinstance(each, dict)
    )
