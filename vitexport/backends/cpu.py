"""ONNX Runtime on the CPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vitexport.backends.runner import Feeds, Runner, RunSpec
from vitexport.bundle import Array, Graph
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


@dataclass(frozen=True)
class _State:
    """ONNX Runtime's own tensor, on the device that it was made on."""

    value: Any

    def __len__(self) -> int:
        return int(self.value.shape()[0])

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return np.array(self.value.numpy())


class CpuRunner(Runner):
    where, device = "ONNX Runtime on the CPU", "cpu"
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
        if self.graph.outputs[-1].updates:
            return self._infer_in_place(feeds)
        names = [each.name for each in self.graph.outputs]
        return dict(zip(names, self._session.run(names, feeds), strict=True))

    def close(self) -> None:
        self._session = None

    def _infer_in_place(self, feeds: Feeds) -> dict[str, Any]:
        """Given one tensor as its input and its output, ScatterND writes only the new rows."""
        binding = self._session.io_binding()
        for name, tensor in feeds.items():
            if isinstance(tensor, _State):
                binding.bind_ortvalue_input(name, tensor.value)
            else:
                binding.bind_cpu_input(name, tensor)
        for each in self.graph.outputs:
            if isinstance(state := feeds.get(each.updates or ""), _State):
                binding.bind_ortvalue_output(each.name, state.value)
            else:
                binding.bind_output(each.name, self.device if each.updates else "cpu")
        self._session.run_with_iobinding(binding)
        found = zip(self.graph.outputs, map(_State, binding.get_outputs()), strict=True)
        return {each.name: value if each.updates else np.asarray(value) for each, value in found}


RUNNER = CpuRunner
