"""`vitexport.build_engine`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vitexport.api.options import Sizes, parse_frames, parse_names, sizes_among
from vitexport.backends.gpu import find_gpu
from vitexport.backends.tensorrt.frame_graphs import FrameGraphs
from vitexport.backends.tensorrt.library import library_for_building
from vitexport.backends.tensorrt.plan import Layers
from vitexport.backends.tensorrt.settings import Settings
from vitexport.bundle import FP32, Bundle, Check, StrPath, Variant, conversion_step, editing
from vitexport.errors import InputError, opt, require_choice, warn
from vitexport.names import PRECISIONS, Precision
from vitexport.results import Result
from vitexport.stages.calibration import read_calibration
from vitexport.stages.conversion import Conversion
from vitexport.stages.engine import EngineJob
from vitexport.stages.precision import provide_precision


@dataclass(frozen=True)
class Engine(Result):
    path: Path
    bundle: Bundle
    check: Check | None
    """None where there was no GPU to run it on."""
    added_precision: bool
    """Whether its ONNX file had to be made first."""
    layers: Layers | None = None
    """What its compiled plan holds."""
    checks: dict[str, Check | None] = field(default_factory=dict, compare=False)
    """Of each graph's engine, by its name in the bundle. `path` is the first of them."""
    precision: Precision | None = None
    seconds: float = field(default=0.0, compare=False)
    """That building and checking took, without making its ONNX file."""

    @property
    def verified(self) -> bool:
        return self.check is not None

    def json_fields(self) -> dict[str, Any]:
        seconds = self.bundle.seconds | {"engine": self.seconds}
        return vars(self) | self.bundle.outline | {"seconds": seconds, "verified": self.verified}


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
    size: Sizes | None = None,
    frame: Sizes | None = None,
) -> Engine:
    """Add a TensorRT engine to a bundle, first making the precision if the bundle lacks it.

    With a GPU, the engine is kept only if it agrees with PyTorch on the built-in photos, and really has
    that precision. `workspace` is in megabytes, or text such as "2G". With `retry`, a failure is followed by
    weak typing and lower optimization levels, in the same precision. Of a bundle's several sizes, `size`
    names those to build, by default all. For each `frame`, such as "1920x1080", it also builds engines that
    preprocess a decoder's frames of that width and height on the GPU, and shorten large outputs there.
    """
    require_choice("precision", precision, PRECISIONS)
    asked = Settings.parse(weak_typing, workspace, optimization_level)
    if calib is not None and precision == "fp32":
        raise InputError(
            "FP32 needs no calibration images.", f"Build FP16 or INT8, or leave out {opt.calib}."
        )
    if weak_typing and precision == "fp8":
        raise InputError("FP8 is built only with the file's own types.", f"Leave out {opt.weak_typing}.")
    if (kept := parse_names(keep_float)) and asked.source(Variant(precision)) == FP32:
        raise InputError(
            "This engine is built from fp32.onnx, which is all float.", f"Leave out {opt.keep_float}."
        )
    frames, started = parse_frames(frame), time.monotonic()
    with editing(bundle) as draft:
        sizes = sizes_among(draft, size)
        sizes += [FrameGraphs(draft.manifest, each).manifest.graph.size for each in frames]
        library, gpu = library_for_building(), find_gpu()
        library.require_precision(precision, gpu)
        settings = asked.fitted(library, gpu)
        if lacking := draft.manifest.not_in_tensorrt:
            warn(f"TensorRT 10.3 lacks {'; '.join(lacking)}, so this build will probably fail.")
        data = None if calib is None else read_calibration(draft, Path(calib))
        added = provide_precision(draft, precision, Conversion(data, keep_float=kept))
        if added:
            draft.add_step(conversion_step(draft.manifest, precision, calib))
        built = EngineJob(draft, library, gpu, Variant(precision), retry).add(settings, sizes, frames)
        name, checks = next(iter(built)), {name: each.check for name, each in built.items()}
        made = draft.commit()
    seconds = time.monotonic() - started - sum(made.seconds.values())
    return Engine(made.path / name, made, checks[name], added, built[name].layers, checks, precision, seconds)
