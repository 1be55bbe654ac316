"""A TensorRT engine on the GPU."""

import threading
import weakref
from contextlib import ExitStack
from typing import Any

from vitexport.bundle.names import Half, Precision, engine_name
from vitexport.bundle.reading import Bundle, Floats, Pixels
from vitexport.engine.device import find_gpu
from vitexport.engine.library import RTX, STANDARD, load_library
from vitexport.engine.manifest import read_engine, require_fit, unusable
from vitexport.errors import InputError, MachineError
from vitexport.runtime.cuda_memory import Buffer, Stream
from vitexport.runtime.runner import Runner


class TensorRtRunner(Runner):
    backend = "tensorrt"

    def __init__(self, bundle: Bundle, precision: Precision, half: Half | None = None) -> None:
        gpu = find_gpu()
        if gpu is None:
            raise MachineError("TensorRT needs an NVIDIA GPU, and there is none here.", "Use --backend cpu.")
        path, self.engine_manifest = read_engine(bundle, precision, half)
        self._library = library = load_library(*dict.fromkeys((self.engine_manifest.library, STANDARD, RTX)))
        require_fit(bundle, self.engine_manifest, library, gpu)
        how = f"{engine_name(precision, half)}, in {library} on {gpu}"
        super().__init__(bundle.manifest.of_half(half), precision, how)
        self._lock = threading.Lock()

        with ExitStack() as cleanup:
            self._stream = Stream(cleanup)
            largest = self.input.batches[-1]
            self._input = Buffer((largest, *self.input.shape[1:]), self.input.dtype, cleanup)
            self._output = Buffer((largest, self.output_size), "float32", cleanup)
            # Runtime, engine and context, which must be let go in the opposite order.
            self._objects: list[Any] = [library.api.Runtime(library.logger)]
            cleanup.callback(_release, self._objects)
            self._objects.append(self._objects[0].deserialize_cuda_engine(path.read_bytes()))
            if self._objects[1] is None:
                raise unusable(
                    bundle, precision, f"does not load in {library} ({library.take_errors()})", half
                )
            self._objects.append(self._objects[1].create_execution_context())
            self._expect(self._objects[2] is not None, "create a context")
            for name, buffer in (("input", self._input), ("logits", self._output)):
                self._expect(self._objects[2].set_tensor_address(name, buffer.address), f"bind {name}")
            self._finalize = weakref.finalize(self, cleanup.pop_all().close)

    def _infer(self, batch: Pixels) -> Floats:
        with self._lock:
            if not self._finalize.alive:
                raise InputError("This model has been closed.", "Load it again.")
            rows = len(batch)
            if self.input.max_batch:
                self._expect(self._objects[2].set_input_shape("input", batch.shape), "set the batch size")
            self._input.host[:rows] = batch
            try:
                self._input.upload(rows, self._stream)
                self._expect(self._objects[2].execute_async_v3(int(self._stream.handle)), "run the engine")
                self._output.download(rows, self._stream)
            finally:
                self._stream.synchronize()
            return self._output.host[:rows].copy()

    def close(self) -> None:
        super().close()
        with self._lock:
            self._finalize()

    def _expect(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise MachineError(
                f"{self._library} could not {action}: {self._library.take_errors()}.",
                "Check the GPU's free memory, or rebuild the engine.",
            )


def _release(objects: list[Any]) -> None:
    while objects:
        objects.pop()
