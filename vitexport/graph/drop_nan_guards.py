"""Some PyTorch releases zero NaNs after attention's Softmax. Only a mask can cause them."""

from typing import Any

import onnx_ir as ir
from onnxscript.rewriter.pattern import MatchResult, RewriteRuleClassBase, RewriteRuleSet

from vitexport.graph import editing


class _DropNanGuard(RewriteRuleClassBase):
    def pattern(self, op: Any, weights: Any, zero: Any) -> Any:
        return op.Where(op.IsNaN(weights), zero, weights)

    def check(self, context: Any, weights: ir.Value, zero: ir.Value) -> MatchResult:
        result = MatchResult()
        softmax = editing.producer(weights, "Softmax")
        if softmax is None or editing.producer(editing.operand(softmax), "MatMul") is None:
            return result.fail("The scores may be masked, and a fully masked row is NaN.")
        filler = editing.constant(zero)
        if filler is None or filler.size != 1 or filler.ndim > len(editing.dims(weights)):
            return result.fail("The filler may broadcast.")
        return result

    def rewrite(self, op: Any, weights: ir.Value, zero: ir.Value) -> Any:
        return op.Identity(weights)


def drop_nan_guards(model: ir.Model) -> int:
    return RewriteRuleSet([_DropNanGuard.rule()]).apply_to_model(model)
