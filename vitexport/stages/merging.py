"""Token merging. The exact graph stays in the bundle, since all drift is measured from it."""

import onnx_ir as ir

from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import RunSpec, specs_of
from vitexport.bundle import FP32, UNMERGED, Draft, Manifest, Merging, Variant
from vitexport.errors import GateError, InputError, call, opt
from vitexport.graph.files import load_fp32
from vitexport.graph.token_merging.analysis import require_blocks
from vitexport.graph.token_merging.schedule import even_schedule, merge_by_schedule
from vitexport.stages.conversion import HeldOut
from vitexport.stages.staging import OUR_FAULT, check_files, write_model
from vitexport.verify.checks import enforce, record_caveats


def merged(model: ir.Model, merging: Merging | None) -> ir.Model:
    """A copy that shares the weights."""
    if merging is None:
        return model
    if not merging.schedule:
        raise InputError(
            "This bundle merges tokens by ToMe, which new files can no longer do. Nothing was written.",
            f"Export it again with the same options: {opt.merge_tokens} now writes a schedule.",
        )
    merge_by_schedule(copy := model.clone(), merging.schedule, merging.of_tokens)
    return copy


def require_mergeable(manifest: Manifest) -> None:
    """The graph cannot tell: a factorised encoder's temporal blocks look like any ViT's."""
    if manifest.outputs:
        raise InputError(
            "Tokens can be merged only in a model that gives one vector: maps and boxes need all of them.",
            f"Export without it. A smaller {opt.size} is the way to less work.",
        )
    if manifest.streaming:
        raise InputError(
            "Tokens cannot be merged in a factorised encoder.", "Export without it: streaming saves far more."
        )


def before_merging(manifest: Manifest) -> Variant:
    """What INT8 and FP8 are calibrated on. Tokens are merged afterwards, but a pruned graph is its own."""
    return UNMERGED if manifest.merging else FP32


def keep_exact(draft: Draft) -> None:
    """As unmerged.onnx, before a lossy graph takes the name fp32.onnx."""
    for graph in draft.manifest.graphs:
        write_model(draft, graph, UNMERGED, load_fp32(draft, graph))
    for spec in specs_of(draft.manifest, UNMERGED):
        check_files(draft, spec, OUR_FAULT)


def add_merging(draft: Draft, held_out: HeldOut, merging: Merging) -> None:
    """fp32.onnx becomes unmerged.onnx, and its merging form takes the name."""
    keep_exact(draft)
    tokens = require_blocks(first := load_fp32(draft))[0].tokens
    schedule = merging.schedule or even_schedule(first, merging.tokens, merging.first_block)
    merging = Merging(schedule=schedule, of_tokens=tokens, min_agreement=merging.min_agreement)
    draft.update(merging=merging)
    for graph in draft.manifest.graphs:
        write_model(draft, graph, FP32, merged(load_fp32(draft, graph, UNMERGED), merging))
    advice = f"Or judge it on your own images with {opt.calib('DIR')}: the built-in ones are few."
    if held_out.has_own_images:
        advice = f"{call('tune')} finds the most that fits."
    for spec in specs_of(draft.manifest, FP32):
        enforce(
            held_out.check_files(draft, spec, for_cpu=True),
            f"Merge fewer tokens, start in a later block, or lower {opt.min_agreement}. {advice}",
        )
    record_caveats(draft, "fp32")


def require_room(draft: Draft, held_out: HeldOut) -> None:
    """Otherwise every layer would fall back to float in turn before the budget failed."""
    if draft.manifest.exact == FP32:
        return
    with open_pipeline(draft, RunSpec(FP32)) as pipeline:
        check = held_out.judge(draft, pipeline)
    if not check.passed:
        what, less = (
            ("Token merging", "merge fewer tokens") if draft.manifest.merging else ("Pruning", "do not prune")
        )
        raise GateError(
            f"{what} alone misses the budget: {check.basis}. Nothing was written.",
            f"Lower {opt.min_agreement}, or export again and {less}.",
        )
