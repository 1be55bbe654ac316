"""Trying one part of this machine. Each runs in a process of its own, since a broken one may crash it."""

import ctypes.util
import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module, metadata
from typing import Literal

from vitexport.errors import MachineError, VitexportError
from vitexport.extras import require

Status = Literal["ok", "absent", "broken"]
Outcome = tuple[Status, str, str | None]
"""With what was found, and what to do about it."""


def _package(module: str) -> Outcome:
    loaded = require(module, extra="")
    return "ok", str(getattr(loaded, "__version__", "installed")), None


def _onnxruntime() -> Outcome:
    """It also runs a model of its own, since it may crash only then."""
    ort = require("onnxruntime", extra="cpu")
    import numpy as np

    session = ort.InferenceSession(
        import_module("onnxruntime.datasets").get_example("sigmoid.onnx"), providers=["CPUExecutionProvider"]
    )
    session.run(None, {each.name: np.zeros(each.shape, np.float32) for each in session.get_inputs()})
    builds = []
    for name in ("onnxruntime", "onnxruntime-gpu"):
        with suppress(metadata.PackageNotFoundError):
            builds.append(metadata.distribution(name))
    if len(builds) > 1:
        fix = "Uninstall both, and install one again."
        return "broken", "onnxruntime and onnxruntime-gpu overwrite each other's files", fix
    listed = "with" if "CUDAExecutionProvider" in ort.get_available_providers() else "without"
    return "ok", f"{ort.__version__}, {listed} the provider for the cuda back end", None


def _cuda() -> Outcome:
    from vitexport.backends.gpu import cuda_runtime, driver_version, find_gpu

    gpu = find_gpu()
    try:
        number = cuda_runtime().CUDART_VERSION
    except MachineError:
        return "absent", "no driver, and no bindings", "For a GPU, see TensorRT."
    bindings = f"bindings for {number // 1000}.{number % 1000 // 10}"
    if gpu is None and not ctypes.util.find_library("cuda"):
        return "absent", f"no driver; {bindings}", "For a GPU, install NVIDIA's driver."
    return "ok", f"driver for {driver_version()}; {bindings}", None


def _gpu() -> Outcome:
    """Bytes are sent there and back, since a GPU can be listed and still not work."""
    import numpy as np

    from vitexport.backends.gpu import find_gpu
    from vitexport.backends.tensorrt.cuda import Buffer, Stream

    if (gpu := find_gpu()) is None:
        return "absent", "none", "Without one, models run on the CPU, with the extra cpu."
    with ExitStack() as cleanup:
        stream, buffer, sent = Stream(cleanup), Buffer((256,), "uint8", cleanup), np.arange(256)
        buffer.fill(sent, stream)
        kept = buffer.keep(len(sent), stream)
        stream.synchronize()
        if not np.array_equal(kept, sent):
            return "broken", f"{gpu} does not give back what it is sent", "Reinstall its driver."
    return "ok", f"{gpu}, {gpu.memory_mb} MB{' shared with the system' * gpu.integrated}", None


def _tensorrt(name: str) -> Outcome:
    from importlib.util import find_spec

    from vitexport.backends.gpu import find_gpu
    from vitexport.backends.tensorrt.library import load_library
    from vitexport.backends.tensorrt.settings import known_fault
    from vitexport.targets import RTX

    try:
        library = load_library(name)
    except MachineError as error:
        if name in sys.modules or find_spec(name):
            raise
        return "absent", "not installed", error.fix
    gpu = find_gpu()
    if gpu is None and name != RTX:
        return "absent", f"{library.version}, with no GPU to start it on", "Without one, use TensorRT-RTX."
    library.require_working(gpu)
    caveat = known_fault(library.target(gpu))
    return "ok", library.version, caveat and f"An engine that is wrong is refused. {caveat}"


_SPECIAL: dict[str, Callable[[], Outcome]] = {
    "onnxruntime": _onnxruntime,
    "cuda": _cuda,
    "gpu": _gpu,
    "tensorrt": lambda: _tensorrt("tensorrt"),
    "tensorrt_rtx": lambda: _tensorrt("tensorrt_rtx"),
}


def _outcome(subject: str) -> Outcome:
    try:
        return _SPECIAL[subject]() if subject in _SPECIAL else _package(subject)
    except VitexportError as error:
        if subject not in _SPECIAL or subject == "onnxruntime":  # Our error only wraps that of the import.
            return "broken", _reason(error.__cause__ or error), None
        return "broken", error.cause, error.fix
    except Exception as error:
        return "broken", _reason(error), None


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(_outcome(sys.argv[1]))}\n")
    sys.stdout.flush()
    if sys.argv[1] != "onnxruntime":  # It is reported to abort as the process exits.
        os._exit(0)  # Some libraries take longer to leave than to import.
