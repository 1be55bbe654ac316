"""GELU's tanh form, spelled out in operators, becomes one Gelu.

Spelled out, its cube would keep it in FP32, and INT8 would not see that its output is one-sided.
"""

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.gelu import fuse_gelu


@editing.for_each("Tanh")
def fuse_tanh_gelus(node: ir.Node) -> bool:
    return fuse_gelu(node)
