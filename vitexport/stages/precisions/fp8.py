"""fp32.onnx to a checked fp8.onnx, with less and less of it in FP8 until it holds the budget."""

from collections.abc import Iterator

import onnx_ir as ir

from vitexport import progress
from vitexport.backends.runner import specs_of
from vitexport.bundle import Draft, Fp8, Graph, Variant
from vitexport.errors import GateError, InputError, opt, warn
from vitexport.graph.files import load_fp32
from vitexport.precision import layer_names
from vitexport.precision.fp8 import convert_to_fp8, fp8_sites, output_errors
from vitexport.precision.int8.sites import Site
from vitexport.precision.sensitivity import fallbacks
from vitexport.precision.session import measure_ranges
from vitexport.stages.calibration import GraphFeeds, recorded_calibration
from vitexport.stages.conversion import Conversion, HeldOut, require_fp8_opset
from vitexport.stages.merging import before_merging, require_room
from vitexport.stages.staging import range_feeds, write_model
from vitexport.verify.checks import record_caveats


def add(draft: Draft, conversion: Conversion) -> None:
    require_fp8_opset(draft.manifest.opset)
    data = conversion.data or recorded_calibration(draft)
    budget = conversion.min_agreement or draft.manifest.default_agreement
    exact = load_fp32(draft, None, before_merging(draft.manifest))
    layer_names.require_known(exact, conversion.keep_float)
    asked = layer_names.named_sites(fp8_sites(exact), conversion.keep_float)
    sites = {name: site for name, site in fp8_sites(exact).items() if name not in asked}
    if not sites:
        raise InputError(
            "FP8 would gain nothing: no large linear layer with channels in multiples of 16 is left for it.",
            "Use FP16.",
        )
    held_out = conversion.held_out or HeldOut(draft, data, budget)
    specs = specs_of(draft.manifest, Variant("fp8"))
    ranges = {
        graph: measure_ranges(load_fp32(draft, graph), progress.track(feeds, "Measuring ranges"))
        for spec in specs
        for graph, feeds in range_feeds(draft, spec, data)
    }
    layers_by_site = {graph: _layers_by_site(draft, graph) for graph in ranges}
    calibration = GraphFeeds(draft.manifest.graph, data.calibration)
    for number, (floats, attention) in enumerate(_attempts(exact, sites, calibration)):
        kept = [name for name in sites if name not in floats]
        attentions = 0
        for graph, found in ranges.items():
            layers = {each for name in kept for each in layers_by_site[graph].get(name, ())}
            attentions += convert_to_fp8(model := load_fp32(draft, graph), found, layers, attention=attention)
            write_model(draft, graph, Variant("fp8"), model)
        checks = [held_out.check_files(draft, each, for_cpu=False) for each in specs]
        if all(check.passed for check in checks):
            break
        if number == 0:
            require_room(draft, held_out)
    else:
        basis = next(check.basis for check in checks if not check.passed)
        raise GateError(
            f"Even one FP8 layer misses the budget of {budget:.1%} agreement: {basis}. Nothing was written.",
            f"Lower {opt.min_agreement}, or use FP16.",
        )
    if floats:
        warn(f"To hold the budget, FP8 keeps {len(floats)} of its {len(sites)} layers in FP16.")
    made = Fp8(
        calibration=data.source,
        min_agreement=held_out.budget.min_agreement,
        layers=tuple(kept),
        float_layers=(*asked, *floats),
        attention=bool(attentions),
    )
    draft.update(fp8=made)
    record_caveats(draft, "fp8")


def _layers_by_site(draft: Draft, graph: Graph) -> dict[str, list[str]]:
    """A graph's nodes may be numbered otherwise than the first's, but its sites have the same names."""
    sites = fp8_sites(load_fp32(draft, graph, before_merging(draft.manifest)))
    return {name: [str(each.node.name) for each in site.layers] for name, site in sites.items()}


def _attempts(model: ir.Model, sites: dict[str, Site], feeds: GraphFeeds) -> Iterator[tuple[list[str], bool]]:
    """The sites to keep in float, and whether attention is FP8. It is given up once a quarter of them are."""
    yield [], True
    for floats in fallbacks(model, sites, output_errors, feeds):
        yield floats, len(floats) < len(sites) / 4
