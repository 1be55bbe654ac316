"""Writing the graphs of token reuse for one of a draft's ONNX files."""

from typing import Any

from vitexport import progress
from vitexport.bundle import Draft, Reuse, weights_name
from vitexport.graph import files, opsets
from vitexport.graph.passes import Refusal
from vitexport.graph.token_reuse import Rewrite

_FRACTIONS = (1 / 12, 1 / 4, 1 / 2)
"""Of the patches, for each graph."""
_ALIGNMENT = 8
"""A GPU's kernels take rows in eights."""


def write_graphs(draft: Draft, plain: str, settings: Reuse) -> Reuse:
    """The settings, with what was written or why nothing was."""
    model = files.load(draft.file(plain))
    try:
        rewrite = Rewrite(model)
        patches = _patch_counts(rewrite.patches, rewrite.leading)
    except Refusal as reason:
        return settings.model_copy(update={"refusal": str(reason)})
    found: dict[str, Any] = {"patch": rewrite.patch, "patches": patches, "state": rewrite.state}
    names = (settings := settings.model_copy(update=found)).files(plain)
    paths, weights = list(map(draft.stage, names)), weights_name(plain.replace(".onnx", "-reuse.onnx"))
    models = [*(Rewrite(model).for_some_patches(count) for count in patches), rewrite.for_all_patches()]
    for place, each in enumerate(progress.track(models, "Rewriting the graph")):
        each.metadata_props.clear()  # It describes a file that takes an image alone.
        lowered = opsets.lowered(each, draft.manifest.opset)
        files.save_sharing(lowered, paths[place], draft.stage(weights), paths[:place])
        files.validate(paths[place])
    for name in names:
        draft.record(name, weights if draft.stage(weights).stat().st_size else None)
    return settings


def _patch_counts(patches: int, leading: int) -> tuple[int, ...]:
    rows = {max(round(each * patches / _ALIGNMENT), 1) * _ALIGNMENT for each in _FRACTIONS}
    if counts := tuple(each - leading for each in sorted(rows) if 0 < each - leading < 2 * patches / 3):
        return counts
    raise Refusal(f"it has only {patches} patches")
