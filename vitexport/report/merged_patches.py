"""Which patches of an image end up in one token."""

import onnx_ir as ir

from vitexport.bundle.graphs import filled
from vitexport.bundle.names import INPUT
from vitexport.bundle.reading import Pixels
from vitexport.graph import editing
from vitexport.precision.session import exposing, open_session
from vitexport.report.features import Integers


def final_tokens(graph: ir.Model, sample: Pixels) -> Integers:
    """For each of the model's tokens, the place of the one that it is part of after the last merge."""
    # Each step has one ArgMax, which gives every token's new place.
    steps = (each for each in editing.nodes(graph, "ArgMax") if editing.layer_of(each).endswith(".merge"))
    names = [str(step.outputs[0].name) for step in steps]
    feeds = {INPUT: filled(sample[None], editing.batch_of(graph))}
    outputs = open_session(exposing(graph, names)).run(names, feeds)
    places, *later = (each[0].ravel() for each in outputs)
    for moves in later:
        places = moves[places]
    return places
