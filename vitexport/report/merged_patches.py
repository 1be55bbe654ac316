"""Which patches of an image end up in one token."""

from itertools import groupby

import numpy as np
import onnx_ir as ir

from vitexport.bundle.graphs import filled
from vitexport.bundle.names import INPUT
from vitexport.bundle.reading import Pixels
from vitexport.graph import editing
from vitexport.precision.session import exposing, open_session
from vitexport.report.features import Integers


def final_tokens(graph: ir.Model, sample: Pixels) -> Integers:
    """For each of the model's tokens, the place of the one that it is part of after the last merge."""
    choosing = [
        each
        for each in editing.nodes(graph, "GatherND", "ArgMax")
        if editing.layer_of(each).endswith(".merge")
    ]
    steps = [_choices(list(nodes)) for _, nodes in groupby(choosing, editing.layer_of)]
    names = [name for step in steps for name in step]
    outputs = open_session(exposing(graph, names)).run(
        names, {INPUT: filled(sample[None], editing.batch_of(graph))}
    )
    found = {name: each[0].ravel() for name, each in zip(names, outputs, strict=True)}
    places, *later = (_moves(*(found[name] for name in step)) for step in steps)
    for moves in later:
        places = moves[places]
    return places


def _choices(step: list[ir.Node]) -> list[str]:
    """A schedule's step ends in each token's new place, and ToMe's in its sources, targets and kept."""
    if step[-1].op_type == "ArgMax":
        return [str(step[-1].outputs[0].name)]
    return [str(editing.operand(each, 1).name) for each in step[-3:]]


def _moves(*choices: Integers) -> Integers:
    if len(choices) == 1:
        return choices[0]
    sources, targets, kept = choices
    moves = np.empty(len(sources) + len(kept), np.int64)
    moves[kept] = np.arange(len(kept))
    moves[sources] = moves[targets]
    return moves
