"""Token merging. The exact graph stays in the bundle, since all drift is measured from it."""

import onnx_ir as ir

from vitexport.backends.choice import open_runner
from vitexport.backends.runner import RunSpec
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.records import Merging
from vitexport.bundle.variants import FP32, UNMERGED
from vitexport.bundle.writing import Draft
from vitexport.errors import GateError, InputError
from vitexport.graph.files import load_fp32
from vitexport.graph.token_merging.schedule import even_schedule, merge_by_schedule
from vitexport.stages.held_out import HeldOut
from vitexport.stages.staging import OUR_FAULT, check_file, write_model
from vitexport.verify.budgets import record_caveats
from vitexport.verify.checks import enforce


def merged(model: ir.Model, merging: Merging | None) -> ir.Model:
    """A copy that shares the weights."""
    if merging is None:
        return model
    if not merging.schedule:
        raise InputError(
            "This bundle merges tokens by ToMe, which new files can no longer do. Nothing was written.",
            "Export it again with the same options: `merge_tokens` now writes a schedule.",
        )
    merge_by_schedule(copy := model.clone(), merging.schedule)
    return copy


def require_mergeable(manifest: Manifest) -> None:
    """The graph cannot tell: a factorised encoder's temporal blocks look like any ViT's."""
    if manifest.outputs:
        raise InputError(
            "Tokens can be merged only in a model that gives one vector: maps and boxes need all of them.",
            "Export without it. A smaller `size` is the way to less work.",
        )
    if manifest.streaming:
        raise InputError(
            "Tokens cannot be merged in a factorised encoder.", "Export without it: streaming saves far more."
        )


def add_merging(draft: Draft, held_out: HeldOut, merging: Merging) -> None:
    """fp32.onnx becomes unmerged.onnx, and its merging form takes the name."""
    write_model(draft, UNMERGED.onnx, load_fp32(draft))
    check_file(draft, UNMERGED, OUR_FAULT)
    model = load_fp32(draft, UNMERGED)
    schedule = merging.schedule or even_schedule(model, merging.tokens, merging.first_block)
    draft.update(merging=Merging(schedule=schedule, min_agreement=merging.min_agreement))
    write_model(draft, FP32.onnx, merged(model, draft.manifest.merging))
    advice = "Or judge it on your own images with `calib=DIR`: the built-in ones are few."
    if held_out.has_own_images:
        advice = "`tune()` finds the most that fits."
    enforce(
        held_out.check_files(draft, FP32, for_cpu=True),
        f"Merge fewer tokens, start in a later block, or lower `min_agreement`. {advice}",
    )
    record_caveats(draft, "fp32")


def require_room(draft: Draft, held_out: HeldOut) -> None:
    """Otherwise every layer would fall back to float in turn before the budget failed."""
    if not draft.manifest.merging:
        return
    with open_runner(draft, RunSpec(FP32)) as runner:
        check = held_out.judge(draft, runner)
    if not check.passed:
        raise GateError(
            f"Token merging alone misses the budget: {check.basis}. Nothing was written.",
            "Lower `min_agreement`, or export again and merge fewer tokens.",
        )
