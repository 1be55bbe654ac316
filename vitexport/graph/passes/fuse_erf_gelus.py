"""The exact GELU, which files before opset 20 spell out, becomes one Gelu.

INT8 then sees it is one-sided.
"""

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.gelu import fuse_gelu


@editing.for_each("Erf")
def fuse_erf_gelus(node: ir.Node) -> bool:
    return fuse_gelu(node)
