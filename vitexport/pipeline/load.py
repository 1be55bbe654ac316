"""`vitexport.load`."""

from vitexport.bundle.names import BackendOption, Precision
from vitexport.bundle.reading import StrPath, open_bundle
from vitexport.pipeline.verification import check_on_references, enforce
from vitexport.runtime.choice import choose_one, open_runner
from vitexport.runtime.halves import HalvesRunner
from vitexport.runtime.predictor import Predictor
from vitexport.runtime.tensorrt import TensorRtRunner


def load(
    bundle: StrPath,
    *,
    precision: Precision | None = None,
    backend: BackendOption = "auto",
    threads: int | None = None,
    streaming: bool = True,
) -> Predictor:
    """Load a bundle for inference. Without a precision, the tuned one runs, or else the most exact.

    A factorised encoder runs as its two halves. Without `streaming` it runs whole, as suits single clips.
    """
    opened = open_bundle(bundle)
    streams = streaming and opened.manifest.streaming is not None
    runner = open_runner(opened, *choose_one(opened, precision, backend), threads, streams=streams)
    first = runner.spatial if isinstance(runner, HalvesRunner) else runner
    if isinstance(first, TensorRtRunner) and not first.engine_manifest.verified:
        # It was built without a GPU, so this is the first chance to see its answers.
        enforce(check_on_references(opened, runner), "Rebuild it on this machine with vitexport trt.")
    if runner.backend == "openvino":
        # The bundle's gates ran in ONNX Runtime, and OpenVINO picks other kernels for each CPU.
        enforce(check_on_references(opened, runner), "Use --backend cpu.")
    return Predictor(opened.manifest, runner)
