"""ONNX Runtime on the CPU."""

from pathlib import Path
from typing import Any

from vitexport.backends.runner import Feeds, Runner, RunSpec
from vitexport.bundle import Graph
from vitexport.errors import MachineError, first_line
from vitexport.extras import require


def create_session(path: Path, threads: int | None = None, *, optimize: bool = True) -> Any:
    ort = require("onnxruntime", extra="cpu")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    # Idle workers would otherwise keep spinning on the cores that decode the next image.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the file's order. By default an extra output may run last, and keep it alive until then.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    try:
        return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no base class.
        raise MachineError(
            f"ONNX Runtime {ort.__version__} cannot load {path.name}: {first_line(error)}.",
            "Upgrade it with: pip install -U onnxruntime",
        ) from error


class CpuRunner(Runner):
    where = "ONNX Runtime on the CPU"
    fix_if_it_drifts: str | None = None

    def __init__(self, graph: Graph, spec: RunSpec, path: Path, session: Any = None) -> None:
        """`session` is one that is open already, on that file or on a form of it."""
        super().__init__(graph, spec, path)
        # Its optimizer would take FP8's Q/DQ pairs for INT8's.
        self._session = session or create_session(path, spec.threads, optimize=spec.precision != "fp8")
        ends = (*self._session.get_inputs(), *self._session.get_outputs())
        self._require_shapes(
            {end.name: [side if isinstance(side, int) else None for side in end.shape] for end in ends}
        )

    def infer(self, feeds: Feeds) -> dict[str, Any]:
        names = [each.name for each in self.graph.outputs]
        return dict(zip(names, self._session.run(names, feeds), strict=True))

    def close(self) -> None:
        self._session = None


RUNNER = CpuRunner
