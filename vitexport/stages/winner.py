"""Writing what `tune` chose, and gating its files in the very form in which they will run."""

import logging
import shutil
from typing import TYPE_CHECKING

from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import specs_of
from vitexport.bundle import Bundle, Check, Draft
from vitexport.data.calibration import CalibrationData
from vitexport.errors import GateError
from vitexport.names import Medium
from vitexport.stages.conversion import Conversion, HeldOut
from vitexport.stages.frontier import Point
from vitexport.stages.merging import add_merging
from vitexport.stages.precision import add_precision
from vitexport.stages.tuner import Configuration
from vitexport.verify.checks import check_on_references
from vitexport.verify.decoding import add_decoding_checks

if TYPE_CHECKING:
    from vitexport.stages.pruning import Pruner

_log = logging.getLogger(__name__)


class WinnerWriter:
    def __init__(self, base: Bundle, held_out: HeldOut, pruner: "Pruner | None", threads: int | None) -> None:
        """`base` holds the exact model."""
        self._base, self._held_out, self._pruner, self._threads = base, held_out, pruner, threads
        self._fast_decoding: dict[Medium, Check] | None = None

    def add(self, draft: Draft, configuration: Configuration, data: CalibrationData) -> bool:
        """False if a file misses the budget: the search ran only the CPU's, and only at the first size."""
        for name in self._base.manifest.files:
            shutil.copyfile(self._base.file(name), draft.stage(name))
        if self._fast_decoding is None:
            add_decoding_checks(draft, data)
            self._fast_decoding = draft.manifest.fast_decoding
        draft.update(fast_decoding=self._fast_decoding)
        try:
            if configuration.merging:
                add_merging(draft, self._held_out, configuration.merging)
            if configuration.pruning and self._pruner:
                self._pruner.add(draft, self._held_out, configuration.pruning)
            if int8 := configuration.int8:
                add_precision(draft, "int8", Conversion(data, held_out=self._held_out, candidate=int8))
        except GateError as error:
            _log.info("%s gives way. %s", configuration, error.cause)
            return False
        return True

    def holds_on_its_back_end(self, draft: Draft, point: Point) -> bool:
        """The stages ran ONNX Runtime. The built-in photos are what each loading will be checked on."""
        if point.backend != "openvino":
            return True
        if made := draft.manifest.quantization:
            draft.update(quantization=made.model_copy(update={"bfloat16": point.bfloat16}))
        for spec in specs_of(draft.manifest, point.variant, point.backend, self._threads):
            with open_pipeline(draft, spec) as pipeline:
                gates = [check_on_references, *[self._held_out.judge] * (not point.is_exact)]
                if not all(gate(draft, pipeline).passed for gate in gates):
                    return False
        return True
