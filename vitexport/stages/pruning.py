"""Pruning a detector: which steps are worth trying, in what order, and the graph that each gives."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import or_
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.backends.runner import specs_of
from vitexport.bundle import FP32, Bundle, Draft, Floats, Graph, Manifest, Pixels, Pruning, Size
from vitexport.data.calibration import CalibrationData
from vitexport.errors import GateError, InputError, opt
from vitexport.extras import quiet
from vitexport.models.pruning import decoder_layers, has_learned_queries, operations, pruned
from vitexport.models.torch_model import TorchModel
from vitexport.stages.conversion import HeldOut
from vitexport.stages.fp32 import graph_of
from vitexport.stages.merging import keep_exact
from vitexport.stages.staging import write_model
from vitexport.tasks import task_of
from vitexport.tasks.detect import Detect
from vitexport.verify.checks import enforce, new_drift, record_caveats
from vitexport.verify.gates import Budget
from vitexport.verify.pytorch import run_in_pytorch

_SCALES = (0.9, 0.8, 0.7, 0.6, 0.5)
_OF_THE_QUERIES = (3 / 4, 1 / 2, 1 / 3, 1 / 6)
_IMAGES = 24
_LEAST_SAVING = 0.02
"""Of the work. Less could not be told from the timing's scatter."""

_log = logging.getLogger(__name__)

ModelOpener = Callable[[Size | None], AbstractContextManager[TorchModel]]


@dataclass(frozen=True)
class _Step:
    """One field of a `Pruning`, and what it does by itself."""

    change: dict[str, Any]
    saving: float
    squared_error: float


class Pruner:
    def __init__(self, bundle: Bundle, open_model: ModelOpener) -> None:
        """`bundle` holds the exact model, which `open_model` gives in PyTorch at each of its sizes."""
        self._bundle, self._open = bundle, open_model
        self._traced: dict[tuple[str, str], ir.Model] = {}

    def ladder(self, data: CalibrationData, budget: Budget) -> list[Pruning]:
        """From the mildest, each with one more step: the one that adds least error for the work it saves.

        The steps are tried in PyTorch, one at a time, on images that will not judge the result.
        """
        manifest = self._bundle.manifest
        _require_prunable(manifest)
        batches = list(islice(data.calibration, math.ceil(_IMAGES / manifest.input.shape[0])))
        with self._open(manifest.graph.size) as model:
            trials = _Trials(model, manifest, np.concatenate(batches), budget)
            axes = [list(trials.steps(name, values)) for name, values in trials.choices()]
        changes = accumulate((step.change for step in _cheapest_first(axes)), or_)
        return [Pruning(**each, min_agreement=budget.min_agreement) for each in changes]

    def graph(self, graph: Graph, pruning: Pruning) -> ir.Model:
        if (key := (graph.name, str(pruning))) not in self._traced:
            manifest = self._bundle.manifest
            with self._open(graph.size) as model, pruned(model, manifest, pruning) as less:
                self._traced[key], _ = graph_of(manifest, graph, less.module)
        return self._traced[key]

    def add(self, draft: Draft, held_out: HeldOut, pruning: Pruning) -> None:
        """fp32.onnx becomes unmerged.onnx, and its pruned form takes the name."""
        keep_exact(draft)
        draft.update(pruning=pruning)
        for graph in draft.manifest.graphs:
            try:
                write_model(draft, graph, FP32, self.graph(graph, pruning))
            except InputError as error:  # Only the first size has been tried.
                raise GateError(error.cause, f"Pass {opt.prune(False)}.") from error
        for spec in specs_of(draft.manifest, FP32):
            enforce(held_out.check_files(draft, spec, for_cpu=True), f"Lower {opt.min_agreement}.")
        record_caveats(draft, "fp32")


def _require_prunable(manifest: Manifest) -> None:
    fix = f"Pass {opt.prune(False)}."
    if manifest.weights.origin == "onnx":
        raise InputError("The sizes inside an ONNX file are fixed.", fix)
    if manifest.text or {each.name for each in manifest.outputs} != {"logits", "boxes"}:
        raise InputError("It needs a model that takes only an image, and gives logits and boxes.", fix)


class _Trials:
    def __init__(self, model: TorchModel, manifest: Manifest, samples: Pixels, budget: Budget) -> None:
        self._model, self._manifest, self._samples, self._budget = model, manifest, samples, budget
        self._wanted, self._whole = self._run(model), self._operations(model)

    def choices(self) -> Iterator[tuple[str, Iterable[Any]]]:
        yield "scale", _SCALES
        yield "decoder_layers", range(decoder_layers(self._model) - 1, 0, -1)
        order = self._queries_by_use()
        yield "queries", (tuple(sorted(order[: math.ceil(it * len(order))])) for it in _OF_THE_QUERIES)

    def steps(self, name: str, values: Iterable[Any]) -> Iterator[_Step]:
        """Up to the first that misses the budget even by itself."""
        saved = _LEAST_SAVING
        for value in values:
            pruning = Pruning(**{name: value}, min_agreement=self._budget.min_agreement)
            try:
                with progress.task(f"Trying {pruning}"), pruned(self._model, self._manifest, pruning) as less:
                    if (saving := 1 - self._operations(less) / self._whole) <= saved:
                        continue
                    (drift := new_drift(self._manifest)).add(self._run(less), self._wanted)
            except InputError as error:  # Such as a size that its windows do not divide.
                _log.info("It does not run with %s. %s", pruning, error.cause)
                continue
            verdict = self._budget.judge_new(drift)
            _log.info(
                "With %s, %.1f%% less work: %s, by %s", pruning, 100 * saving, verdict.outcome, verdict.basis
            )
            if not verdict.passed:
                return
            yield _Step({name: value}, saved := saving, drift.relative_error**2)

    def _queries_by_use(self) -> list[int]:
        task = cast(Detect, task_of(self._manifest))
        best = np.array([task.scores(task.flat.split(each)).max(axis=1) for each in self._wanted])
        if not has_learned_queries(self._model):
            return list(range(best.shape[1]))
        return np.argsort(-best.sum(axis=0), kind="stable").tolist()

    def _run(self, model: TorchModel) -> Floats:
        return run_in_pytorch(
            model, self._samples, self._manifest.preprocessing, self._manifest.input.shape[0]
        )

    def _operations(self, model: TorchModel) -> int:
        shape = self._manifest.input.shape[0], *self._manifest.preprocessing.normalised_shape
        with quiet():
            return max(operations(model, np.ones(shape, np.float32)), 1)


def _cheapest_first(axes: Sequence[list[_Step]]) -> Iterator[_Step]:
    """All their steps, with each axis's in its own order."""
    left = [[_Step({}, 0, 0), *each] for each in axes]

    def price(steps: list[_Step]) -> float:
        last, step = steps[:2]
        return (step.squared_error - last.squared_error) / (step.saving - last.saving)

    while left := [each for each in left if each[1:]]:
        del (cheapest := min(left, key=price))[0]
        yield cheapest[0]
