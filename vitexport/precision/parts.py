"""A model cut into consecutive parts, so that a change to one tensor reruns only what comes after it."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, groupby

import onnx_ir as ir
from onnx_ir.passes import common

from vitexport.bundle import Array, Floats, Tensors
from vitexport.precision.int8.sites import multiply_adds_of
from vitexport.precision.session import Perturbed, values_by_name


class PerturbedInParts:
    def __init__(self, model: ir.Model, names: Collection[str], exposed: Collection[str], count: int) -> None:
        """As `Perturbed`, in up to `count` parts of about the same work."""
        self._outputs = [str(each.name) for each in model.graph.outputs]
        self._parts = [_Part(model, each, names, exposed) for each in _cut(model, count)]

    def run(self, batch: Tensors) -> dict[str, Array]:
        """Without errors: the inputs, the exposed tensors, and all that passes from part to part."""
        known = dict(batch)
        for part in self._parts:
            known |= part.run(known, {}, part.exposed)
        return known

    def outputs(self, known: Tensors, errors: Tensors) -> list[Floats]:
        """`known` is what `run` gave for the batch."""
        found, has_changed = dict(known), False
        for part in self._parts:
            own = {name: each for name, each in errors.items() if name in part.perturbed}
            if has_changed := has_changed or bool(own):
                found |= part.run(found, own)
        return [found[name] for name in self._outputs]


class _Part:
    def __init__(
        self, model: ir.Model, nodes: Sequence[ir.Node], names: Collection[str], exposed: Collection[str]
    ) -> None:
        own, made = set(nodes), [value for node in nodes for value in node.outputs]
        read = (value for node in nodes for value in node.inputs if value and not value.is_initializer())
        self.inputs = list(dict.fromkeys(str(it.name) for it in read if it.producer() not in own))
        leaving = (it for it in made if it.is_graph_output() or not own.issuperset(it.consumers()))
        self.outputs = [str(each.name) for each in leaving]
        self.exposed = [str(it.name) for it in made if it.name in exposed or it.name in self.outputs]
        self.perturbed = [str(each.name) for each in made if each.name in names]
        self._model = Perturbed(_between(model, self.inputs, self.outputs), self.perturbed, self.exposed)

    def run(self, known: Tensors, errors: Tensors, exposed: Sequence[str] = ()) -> dict[str, Array]:
        feeds = {name: known[name] for name in self.inputs}
        return dict(zip(exposed or self.outputs, self._model.run(feeds, errors, exposed), strict=True))


def _cut(model: ir.Model, count: int) -> Iterator[list[ir.Node]]:
    if list(model.graph.subgraphs()):  # Their nodes may read any tensor, and do not declare it.
        count = 1
    done = list(accumulate(map(multiply_adds_of, model.graph)))
    places = (
        (count * max(work - 1, 0) // done[-1], node) for work, node in zip(done, model.graph, strict=True)
    )
    for _, part in groupby(places, key=lambda each: each[0]):
        yield [node for _, node in part]


def _between(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    """A copy that shares the weights."""
    copy = model.clone()
    values = values_by_name(copy)
    copy.graph.outputs[:] = [values[name] for name in outputs]
    copy.graph.inputs.clear()
    for name in inputs:
        copy.graph.inputs.append(given := ir.val(name, values[name].dtype, values[name].shape))
        values[name].name = f"{name}/earlier"
        values[name].replace_all_uses_with(given)
    common.RemoveUnusedNodesPass()(copy)
    return copy
