import onnx_ir as ir
import pytest

from tests.support.graphs import assert_same, normal
from vitexport.precision.int8.sites import find_sites
from vitexport.precision.parts import PerturbedInParts
from vitexport.precision.session import Perturbed


@pytest.mark.parametrize("count", [1, 5])
def test_errors_have_the_same_effect_in_parts_as_in_the_whole(count, vit_bundle):
    model, batch = ir.load(vit_bundle.file("fp32.onnx")), {"input": normal(1, 3, 64, 64)}
    sites = find_sites(model).values()
    names = [each.output.name for site in sites for each in site.layers]
    inputs = [site.input.name for site in sites]
    whole, parts = Perturbed(model, names, inputs), PerturbedInParts(model, names, inputs, count)
    known = parts.run(batch)
    for name, wanted in zip(inputs, whole.run(batch, exposed=inputs), strict=True):
        assert_same(known[name], wanted)
    for site in sites:
        errors = {each.output.name: normal(*each.output.shape) for each in site.layers}
        assert_same(parts.outputs(known, errors)[0], whole.run(batch, errors)[0])
