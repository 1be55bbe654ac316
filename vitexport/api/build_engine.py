"""`vitexport.build_engine`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vitexport.api.options import parse_names
from vitexport.backends.gpu import find_gpu
from vitexport.backends.tensorrt.library import library_for_building
from vitexport.backends.tensorrt.plan import Layers
from vitexport.backends.tensorrt.settings import Settings
from vitexport.bundle.names import PRECISIONS, Precision
from vitexport.bundle.reading import Bundle, StrPath
from vitexport.bundle.records import Check
from vitexport.bundle.variants import FP32, Variant
from vitexport.bundle.writing import editing
from vitexport.errors import InputError, require_choice, warn
from vitexport.stages.calibration import read_calibration
from vitexport.stages.engine import EngineJob
from vitexport.stages.precision import Conversion, provide_precision


@dataclass(frozen=True)
class Engine:
    path: Path
    bundle: Bundle
    check: Check | None
    """None where there was no GPU to run it on."""
    added_precision: bool
    """Whether its ONNX file had to be made first."""
    layers: Layers | None = None
    """What its compiled plan holds."""
    checks: dict[str, Check | None] = field(default_factory=dict, compare=False)
    """Of every engine that was built, by its name in the bundle. A factorised ViViT has three."""

    @property
    def verified(self) -> bool:
        return self.check is not None


def build_engine(
    bundle: StrPath,
    *,
    precision: Precision = "fp16",
    calib: StrPath | None = None,
    weak_typing: bool = False,
    workspace: int | str | None = None,
    optimization_level: int | None = None,
    keep_float: str | Sequence[str] | None = None,
    retry: bool = True,
) -> Engine:
    """Add a TensorRT engine to a bundle, first making the precision if the bundle lacks it.

    With a GPU, the engine is kept only if it agrees with PyTorch on the stored images, and really has
    that precision. `workspace` is in megabytes, or text such as "2G". With `retry`, a failure is followed by
    weak typing and lower optimization levels, in the same precision.
    """
    require_choice("precision", precision, PRECISIONS)
    asked = Settings.parse(weak_typing, workspace, optimization_level)
    if calib is not None and precision == "fp32":
        raise InputError("FP32 needs no calibration images.", "Build FP16 or INT8, or leave out `calib`.")
    if weak_typing and precision == "fp8":
        raise InputError("FP8 is built only with the file's own types.", "Leave out `weak_typing`.")
    if (kept := parse_names(keep_float)) and asked.source(Variant(precision)) == FP32:
        raise InputError(
            "This engine is built from fp32.onnx, which is all float.", "Leave out `keep_float`."
        )
    with editing(bundle) as draft:
        library, gpu = library_for_building(), find_gpu()
        library.require_precision(precision, gpu)
        settings = asked.fitted(library, gpu)
        if lacking := draft.manifest.not_in_tensorrt:
            warn(f"TensorRT 10.3 lacks {'; '.join(lacking)}, so this build will probably fail.")
        data = None if calib is None else read_calibration(draft, Path(calib))
        added = provide_precision(draft, precision, Conversion(data, keep_float=kept))
        built = EngineJob(draft, library, gpu, precision, retry).add(settings)
        name, checks = Variant(precision).engine, {name: each.check for name, each in built.items()}
        return Engine(draft.path / name, draft.commit(), checks[name], added, built[name].layers, checks)
