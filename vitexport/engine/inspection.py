"""What an engine really computes in, from the JSON of TensorRT's inspector."""

import json
import re
from collections import Counter
from typing import Any

from pydantic import Field

from vitexport.bundle.names import Precision
from vitexport.bundle.records import Record

# Narrowest first: an INT8 product also takes float scales and a bias.
_TYPES: dict[Precision, str] = {
    "int8": r"(?<!u)int8|_i8i8",
    "fp16": r"fp16|half|_f16f16",
    "fp32": r"fp32|\bfloat\b|_f32f32",
}
_PRODUCT_TYPE = re.compile(r"gemm|conv|correlation|matrixmultiply|fullyconnected", re.IGNORECASE)
_PRODUCT_KERNEL = re.compile(r"gemm|xmma|_Fc|mha")
_NO_PRODUCT = re.compile(r"__myl_|.* (Reformat|NoOp|Shuffle|reshape)$")
_OPAQUE_TYPE = re.compile(r"myelin|foreign", re.IGNORECASE)


class Layers(Record):
    products: dict[Precision, int] = Field(default_factory=dict)
    """Matrix products and convolutions, by the type of their operands."""
    unreadable: int = 0
    """Layers whose insides the inspector does not show."""
    fused_attention: int = 0
    softmaxes: int = 0
    """In the model. Each attention has one."""

    def lacks(self, precision: Precision) -> bool:
        """Only where that is certain."""
        return bool(self.products) and not self.unreadable and precision not in self.products

    def __str__(self) -> str:
        if not self.products:
            return "The inspector does not show this engine's precisions, nor whether attention fused."
        counts = ", ".join(f"{count} in {name.upper()}" for name, count in self.products.items())
        hidden = f" Layers that the inspector does not show: {self.unreadable}." if self.unreadable else ""
        return f"Matrix products and convolutions: {counts}.{hidden} {self._attention}".strip()

    @property
    def _attention(self) -> str:
        if self.fused_attention:
            return f"Attention fused in {self.fused_attention} of the model's {self.softmaxes} softmaxes."
        return "Attention did not fuse." if self.softmaxes and not self.unreadable else ""


def read_layers(information: str | None, softmaxes: int) -> Layers:
    """Takes the JSON of TensorRT 10 and 11. What it cannot read is counted, and never guessed."""
    try:
        layers = list(json.loads(information or "")["Layers"])
    except (ValueError, KeyError, TypeError):
        return Layers(unreadable=1, softmaxes=softmaxes)
    products: Counter[Precision] = Counter()
    unreadable = fused = 0
    for layer in layers:
        if not isinstance(layer, dict) or _OPAQUE_TYPE.search(str(layer.get("LayerType"))):
            unreadable += 1
            continue
        # A name without underscores before it is the model's own, and may hold any word.
        name = str(layer.get("Name"))
        kernel = f"{layer.get('TacticName')} {name if name.startswith('_') else ''}"
        fused += "mha" in kernel
        if _PRODUCT_TYPE.search(str(layer.get("LayerType"))) or _PRODUCT_KERNEL.search(kernel):
            if precision := _operands(layer):
                products[precision] += 1
            else:
                unreadable += 1
        elif _operands(layer) == "int8" and not _NO_PRODUCT.match(f"{name} {layer.get('LayerType')}"):
            unreadable += 1  # It may be a product under a name that is not known here.
    ordered = {name: products[name] for name in _TYPES if products[name]}
    return Layers(products=ordered, unreadable=unreadable, fused_attention=fused, softmaxes=softmaxes)


def _operands(layer: dict[str, Any]) -> Precision | None:
    listed = layer.get("Inputs")
    inputs = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    types = [str(each.get("Datatype") or each.get("Format/Datatype")) for each in inputs]
    text = " ".join([*types, str(layer.get("TacticName"))]).lower()
    return next((name for name, pattern in _TYPES.items() if re.search(pattern, text)), None)
