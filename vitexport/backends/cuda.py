"""ONNX Runtime's CUDA provider. Left to itself, it moves to the CPU with at most a warning."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from vitexport.backends.cpu import CpuRunner
from vitexport.backends.runner import Feeds, RunSpec, use_the_cpu
from vitexport.bundle import Graph
from vitexport.errors import MachineError, call, first_line, warn
from vitexport.extras import require

PROVIDER = "CUDAExecutionProvider"


class CudaRunner(CpuRunner):
    on_gpu, device = True, "cuda"

    def __init__(self, graph: Graph, spec: RunSpec, path: Path) -> None:
        session, whole = _start(path)
        super().__init__(graph, spec, path, session)
        self.fix_if_it_drifts = use_the_cpu()
        self.where = "ONNX Runtime on CUDA" + ", with some nodes on the CPU" * (not whole)

    def infer(self, feeds: Feeds) -> dict[str, Any]:
        try:
            return super().infer(feeds)
        except Exception as error:  # Its errors share no base class.
            raise MachineError(
                f"ONNX Runtime failed on the GPU: {first_line(error)}.",
                "Check the GPU's free memory, and its cuDNN.",
            ) from error


RUNNER = CudaRunner


def _start(path: Path) -> tuple[Any, bool]:
    """The session, and whether every node is on the GPU."""
    install = (
        "Put onnxruntime-gpu in place of onnxruntime, as 'vitexport[cuda]' does; a Jetson needs NVIDIA's "
        f"build. Or use TensorRT, which is faster: {call('build_engine')}"
    )
    try:
        ort = require("onnxruntime", extra="cuda")
    except MachineError as error:
        raise MachineError(error.cause, install) from error
    if PROVIDER not in ort.get_available_providers():
        raise MachineError(f"This ONNX Runtime {ort.__version__} has no CUDA provider.", install)
    if hasattr(ort, "preload_dlls"):
        with redirect_stdout(io.StringIO()):
            ort.preload_dlls()  # It finds the CUDA libraries that pip installed, and prints about the rest.
    try:
        return _session(ort, path, whole=True), True
    except MachineError:
        # A batch range has shape arithmetic, which ONNX Runtime keeps on the CPU on purpose.
        session = _session(ort, path, whole=False)
    warn(f"ONNX Runtime keeps some nodes of {path.name} on the CPU.")
    return session, False


def _session(ort: ModuleType, path: Path, *, whole: bool) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(whole)))
    fix = f"It needs a GPU, and the CUDA and cuDNN that it was built for. See {call('doctor')}"
    try:
        # TF32 has only FP16's precision.
        providers = [(PROVIDER, {"use_tf32": "0"})]
        session = ort.InferenceSession(str(path), options, providers=providers, enable_fallback=False)
    except Exception as error:
        raise MachineError(f"ONNX Runtime cannot start on CUDA: {first_line(error)}.", fix) from error
    if PROVIDER not in session.get_providers():
        raise MachineError("ONNX Runtime lists CUDA, but cannot start it.", fix)
    session.disable_fallback()
    return session
