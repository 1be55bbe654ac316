"""The extras that a step needs, asked for before it starts so that a missing one is a clear message."""

from vitexport.bundle.names import Precision, onnx_name
from vitexport.bundle.reading import Bundle
from vitexport.errors import MachineError, require

_ONNX_TOOLING = ("onnxruntime", "onnx", "onnx_ir")
_EXPORTING = ("torch", "onnxscript", "onnxsim", "safetensors", "huggingface_hub")


def require_onnx_tooling() -> None:
    for module in _ONNX_TOOLING:
        require(module, extra="export")


def require_exporter() -> None:
    require_onnx_tooling()
    for module in _EXPORTING:
        require(module, extra="export")


def has_onnx_tooling() -> bool:
    try:
        require_onnx_tooling()
    except MachineError:
        return False
    return True


def lacking(bundle: Bundle, precision: Precision) -> MachineError:
    fix = (
        f"Run `{bundle.command_to_add(precision)}` on the workstation and copy the bundle again, "
        "or install them with: pip install 'vitexport[export]'"
    )
    if precision in bundle.manifest.precisions:
        fix = f"The bundle's own {precision} needs neither --calib nor --keep-float. {fix}"
    return MachineError(f"This machine lacks the tools that make {onnx_name(precision)}.", fix)


def has_exporter() -> bool:
    try:
        require_exporter()
    except MachineError:
        return False
    return True
