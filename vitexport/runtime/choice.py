"""Which back end and precision run a bundle. What was asked for is never swapped for something else."""

from typing import get_args

from vitexport.bundle.names import BackendOption, Precision, cpu_name
from vitexport.bundle.reading import Bundle, require_known
from vitexport.engine.device import find_gpu
from vitexport.engine.manifest import built_engines
from vitexport.errors import InputError
from vitexport.runtime.cpu import CpuRunner, create_session
from vitexport.runtime.runner import Backend, Runner
from vitexport.runtime.tensorrt import TensorRtRunner


def choose(
    bundle: Bundle, precision: Precision | None, backend: BackendOption
) -> list[tuple[Precision, Backend]]:
    """All that fits the options, the most exact first. `auto` takes engines where they can run."""
    if backend not in get_args(BackendOption):
        raise InputError(
            f"There is no back end {backend!r}.", f"Choose from {', '.join(get_args(BackendOption))}."
        )
    if precision is not None:
        require_known(precision)
    engines = built_engines(bundle, precision)
    if backend == "tensorrt" or (backend == "auto" and engines and find_gpu()):
        return [(each, "tensorrt") for each in engines or [precision or "fp16"]]
    if precision is not None:
        bundle.require(precision)
    return [(each, "cpu") for each in bundle.manifest.precisions if precision in (None, each)]


def open_runner(bundle: Bundle, precision: Precision, backend: Backend, threads: int | None = None) -> Runner:
    if threads is not None and not 1 <= threads <= 1024:
        raise InputError(
            f"{threads} threads cannot be used.", "Pass 1 to 1024, or leave it out for one a core."
        )
    if backend == "tensorrt":
        return TensorRtRunner(bundle, precision)
    name = cpu_name(precision)
    what = f"{name} (widened to FP32)" if precision == "fp16" else name
    return CpuRunner(bundle.manifest, precision, create_session(bundle.file(name), threads), what)
