"""The exact rewrites. A pass edits the model in place, and returns how many places it changed."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass
from onnxscript.rewriter.pattern import RewriteRule, RewriteRuleSet

from vitexport.graph.editing import nodes

Pass = Callable[[ir.Model], int]

_log = logging.getLogger(__name__)


class Refusal(Exception):
    """Why a pass leaves a place that looks like its pattern. It must not have changed anything yet."""


def for_each(*op_types: str) -> Callable[[Callable[[ir.Node], bool]], Pass]:
    """Makes a pass of a function that rewrites one node of these types, and says whether it did."""

    def decorate(rewrite: Callable[[ir.Node], bool]) -> Pass:
        def run(model: ir.Model) -> int:
            return sum(bool(_attempt(rewrite, node.name, node)) for node in nodes(model, *op_types))

        return wraps(rewrite)(run)

    return decorate


def rule(pattern: Callable[..., Any]) -> Callable[[Callable[..., Any]], Pass]:
    """Makes a pass of an onnxscript pattern, and a function that checks a match and gives its replacement.

    The new nodes lose their layer's name, so it suits only those that have no weights.
    """

    def decorate(replacement: Callable[..., Any]) -> Pass:
        def replace(op: Any, **values: ir.Value) -> Any:
            return _attempt(replacement, next(iter(values.values())).name, op, **values)

        def run(model: ir.Model) -> int:
            if count := RewriteRuleSet([RewriteRule(pattern, replace)]).apply_to_model(model):
                IdentityEliminationPass()(model)
            return count

        return wraps(replacement)(run)

    return decorate


def _attempt(rewrite: Callable[..., Any], place: str | None, *arguments: Any, **values: ir.Value) -> Any:
    try:
        return rewrite(*arguments, **values)
    except Refusal as reason:
        _log.debug("%s leaves %s: %s.", rewrite.__name__, place, reason)
        return None
