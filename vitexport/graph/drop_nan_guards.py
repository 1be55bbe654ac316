"""Some PyTorch releases zero NaNs after attention's Softmax. Only a mask of minus infinity can cause them."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass
from onnxscript.rewriter.pattern import MatchResult, RewriteRuleClassBase, RewriteRuleSet

from vitexport.graph import editing


class _DropNanGuard(RewriteRuleClassBase):
    def pattern(self, op: Any, weights: Any, zero: Any) -> Any:
        return op.Where(op.IsNaN(weights), zero, weights)

    def check(self, context: Any, weights: ir.Value, zero: ir.Value) -> MatchResult:
        result = MatchResult()
        softmax = editing.producer(weights, "Softmax")
        if softmax is None or not _is_finite(editing.operand(softmax)):
            return result.fail("The scores may be masked, and a fully masked row is NaN.")
        filler = editing.constant(zero)
        if filler is None or filler.size != 1 or filler.ndim > len(editing.dims(weights)):
            return result.fail("The filler may broadcast.")
        return result

    def rewrite(self, op: Any, weights: ir.Value, zero: ir.Value) -> Any:
        return op.Identity(weights)


def _is_finite(scores: ir.Value) -> bool:
    """A product, perhaps with a bias that leaves every row something to attend to."""
    if add := editing.producer(scores, "Add"):
        bias = editing.constant(editing.operand(add, 1))
        has_open_rows = bias is not None and bool(np.isfinite(np.atleast_1d(bias).max(axis=-1)).all())
        return has_open_rows and _is_finite(editing.operand(add))
    return editing.producer(scores, "MatMul") is not None


def drop_nan_guards(model: ir.Model) -> int:
    count = RewriteRuleSet([_DropNanGuard.rule()]).apply_to_model(model)
    IdentityEliminationPass()(model)
    return count
