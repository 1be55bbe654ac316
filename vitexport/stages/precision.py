"""Adding a precision to a bundle, for every command that does. The work is in `precisions.NAME.add`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

from vitexport import extras
from vitexport.bundle import Draft, Variant
from vitexport.crashes import ON_ORINS, Crash, run_apart
from vitexport.errors import MachineError, opt
from vitexport.names import Precision
from vitexport.stages.conversion import Conversion


def add_precision(draft: Draft, precision: Precision, conversion: Conversion) -> None:
    """Stage its files and record their checks, or raise a `GateError`."""
    if not extras.has_onnx_tooling():
        has_one = precision in draft.manifest.precisions
        raise _lacking_tools(
            draft,
            precision,
            f"This machine lacks the tools that make {draft.manifest.graph.onnx(Variant(precision))}.",
            f"The bundle's own {precision} needs neither {opt.calib} nor {opt.keep_float}. " * has_one,
        )
    draft.keep_float(precision, conversion.keep_float)
    import_module(f"{__package__}.precisions.{precision}").add(draft, conversion)
    if draft.manifest.reuse:
        from vitexport.stages.reuse import renew_reuse

        renew_reuse(draft)


def provide_precision(draft: Draft, precision: Precision, conversion: Conversion) -> bool:
    """For an engine: make the file unless the bundle has it as asked, and say whether it was made."""
    manifest, data = draft.manifest, conversion.data
    kept_before = manifest.keep_float.get(precision, ())
    keep_float = tuple(dict.fromkeys((*kept_before, *conversion.keep_float)))
    earlier = manifest.quantization if precision == "int8" else None
    same_images = data is None or (earlier is not None and earlier.calibration_sha256 == data.sha256)
    if not (precision in manifest.precisions and same_images and set(keep_float) == set(kept_before)):
        asked = replace(conversion, keep_float=keep_float)
        _apart(draft, precision, partial(add_precision, precision=precision, conversion=asked))
        return True
    if earlier and manifest.has_fp16_scales:
        _apart(draft, precision, _widen_scales)
    return False


def _widen_scales(draft: Draft) -> None:
    if not extras.has_onnx_tooling():
        raise _lacking_tools(
            draft,
            "int8",
            "This bundle's int8.onnx has FP16 scales, which overflow in TensorRT, "
            "and this machine lacks the tools that rewrite it.",
        )
    from vitexport.stages.precisions.int8 import upgrade_int8

    upgrade_int8(draft)


def _apart(draft: Draft, precision: Precision, change: Callable[[Draft], None]) -> None:
    """ONNX Runtime may abort on a board, so it stays out of a process that has not loaded it already."""
    if "onnxruntime" in sys.modules:
        change(draft)
        return
    try:
        vars(draft).update(vars(run_apart(partial(_changed, draft, change))))
    except Crash as crash:
        name = draft.manifest.graph.onnx(Variant(precision))
        what, why = (
            ("ONNX Runtime", ON_ORINS) if crash.in_onnxruntime else ("A process", "Memory may be short.")
        )
        raise MachineError(
            f"{what} crashed while making {name} ({crash}). Nothing was written.",
            f"{why} Run {draft.call_to_add(precision)} on the workstation and copy the bundle again: "
            "an engine is built without ONNX Runtime.",
        ) from crash


def _changed(draft: Draft, change: Callable[[Draft], None]) -> Draft:
    change(draft)
    return draft


def _lacking_tools(draft: Draft, precision: Precision, cause: str, note: str = "") -> MachineError:
    return MachineError(
        cause,
        f"{note}Run {draft.call_to_add(precision)} on the workstation and copy the bundle again, "
        "or install them with: pip install onnx onnx-ir onnxruntime",
    )
