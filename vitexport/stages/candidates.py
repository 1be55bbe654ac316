"""Files for TensorRT that hold the budget, and of which only the board can tell the fastest.

A GPU may gain less than a CPU from merging, and more from INT8. Each that misses its gate is left out.
"""

from functools import lru_cache, partial

from vitexport import progress
from vitexport.backends.runner import specs_of
from vitexport.bundle import Draft, Variant
from vitexport.graph.files import load_fp32
from vitexport.precision.int8.forms import make_integer_model, tensorrt_form
from vitexport.precision.qdq import find_attentions
from vitexport.stages.conversion import Conversion
from vitexport.stages.precision import add_precision
from vitexport.stages.precisions import fp16
from vitexport.stages.staging import range_feeds, write_model
from vitexport.verify.checks import enforce, record_caveats


def add_candidates(draft: Draft, conversion: Conversion) -> None:
    """`conversion` has the images, the held-out set, and the INT8 layers that hold it without merging."""
    with draft.attempt():
        add_precision(draft, "fp16", conversion)
    if draft.manifest.merging:
        with draft.attempt():
            fp16.add(draft, conversion, "unmerged")
    if conversion.candidate is None:
        return
    if not (draft.manifest.merging or draft.manifest.quantization):
        with draft.attempt():
            add_precision(draft, "int8", conversion)
    if not draft.manifest.streaming:
        _add_unmerged_int8(draft, conversion)


def _add_unmerged_int8(draft: Draft, conversion: Conversion) -> None:
    data, held_out = conversion.data, conversion.held_out
    assert data and held_out and conversion.candidate
    by_site = conversion.candidate.by_site
    variants = [Variant("int8", "unmerged")] * bool(draft.manifest.merging)
    exact = partial(load_fp32, draft, variant=draft.manifest.exact)
    variants += [Variant("int8", "attention")] * bool(find_attentions(exact()))
    # Both forms have the same integers. Only the last size's are kept, as they take much memory.
    integers = lru_cache(1)(lambda graph: make_integer_model(exact(graph), by_site))
    for variant in variants:
        with draft.attempt():
            for spec in specs_of(draft.manifest, variant):
                ((graph, feeds),) = range_feeds(draft, spec, data)
                batches, attention = progress.track(feeds, "Measuring ranges"), variant.form == "attention"
                write_model(
                    draft, graph, variant, tensorrt_form(integers(graph), batches, attention=attention)
                )
                enforce(held_out.check_files(draft, spec, for_cpu=False), "")
            known = () if draft.manifest.quantization else data.fingerprints
            draft.update(candidate_agreement=held_out.budget.min_agreement, candidate_fingerprints=known)
    if draft.manifest.candidate_agreement:
        record_caveats(draft, "int8")
