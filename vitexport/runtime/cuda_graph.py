"""A stream's work, recorded once and replayed in one launch. A ViT at batch 1 is hundreds of small ones."""

from collections.abc import Callable
from contextlib import suppress

from vitexport.engine.device import call, call_in_cleanup, cuda_runtime
from vitexport.errors import MachineError
from vitexport.runtime.cuda_memory import Stream


class CudaGraph:
    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        """`enqueue` must have run once as it is. If it cannot be captured, the stream stays usable."""
        self._stream = stream
        # In the global mode, another thread's allocation would break this capture, and fail itself.
        mode = cuda_runtime().cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        call("cudaStreamBeginCapture", stream.handle, mode)
        try:
            enqueue()
        except BaseException:
            with suppress(MachineError):
                call("cudaGraphDestroy", call("cudaStreamEndCapture", stream.handle))
            raise
        recording = call("cudaStreamEndCapture", stream.handle)
        try:
            self._handle = call("cudaGraphInstantiateWithFlags", recording, 0)
        finally:
            call_in_cleanup("cudaGraphDestroy", recording)

    def launch(self) -> None:
        call("cudaGraphLaunch", self._handle, self._stream.handle)

    def close(self) -> None:
        call_in_cleanup("cudaGraphExecDestroy", self._handle)
