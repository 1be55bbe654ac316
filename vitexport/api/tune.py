"""`vitexport.tune`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from vitexport.api.export import ExportOptions, export, is_default
from vitexport.api.options import Sizes, sizes_among
from vitexport.backends.choice import open_pipeline
from vitexport.backends.gpu import find_gpu
from vitexport.backends.openvino import has_openvino
from vitexport.backends.runner import RunSpec, require_threads, use_the_cpu
from vitexport.bundle import (
    FP32,
    Bundle,
    Draft,
    Size,
    Step,
    StrPath,
    creating,
    open_bundle,
    require_free,
    step_of,
)
from vitexport.data.datasets import list_images
from vitexport.errors import GateError, InputError, MachineError, Option, call, opt, warn
from vitexport.extras import has_exporter, quiet, require, require_onnx_tooling
from vitexport.models.registry import MODELS
from vitexport.names import DEFAULT_MIN_AGREEMENT, MANIFEST, CpuBackend
from vitexport.results import Result
from vitexport.stages.calibration import read_calibration
from vitexport.stages.conversion import Conversion, HeldOut
from vitexport.stages.frontier import WORTHWHILE, Point, frontier
from vitexport.stages.precision import add_precision
from vitexport.stages.race import race_engines, race_on_cpu
from vitexport.tasks import task_of
from vitexport.verify.gates import Budget, require_reachable
from vitexport.verify.reference import torch_model_of

if TYPE_CHECKING:
    from torch import nn

    from vitexport.models.torch_model import TorchModel
    from vitexport.stages.pruning import Pruner

_CHOSEN_BY_THE_SEARCH = ("fp16", "int8", "merge_tokens", "merge_from", "merge_schedule")


@dataclass(frozen=True)
class TuneReport(Result):
    bundle: Bundle
    winner: Point
    frontier: list[Point]
    """Slowest first, with those that miss the budget."""
    tried: list[Point]
    samples: int
    """How many held-out images, or crops of them, each was judged on. For a bundle, its built-in photos."""
    int8_speedup: float | None
    """With no layer in float and no merging, over FP32. Each is on its faster back end."""

    def json_fields(self) -> dict[str, Any]:
        return vars(self) | self.bundle.outline


def tune(
    model: "StrPath | nn.Module",
    *,
    calib: StrPath | None = None,
    min_agreement: float = DEFAULT_MIN_AGREEMENT,
    output: StrPath | None = None,
    backend: Literal["auto", "tensorrt"] | CpuBackend = "auto",
    threads: int | None = None,
    merge: bool = True,
    prune: bool = True,
    candidates: bool = True,
    fp8: bool = False,
    **options: Any,
) -> TuneReport:
    """Write the bundle that is fastest on this CPU while it holds the budget on held-out images.

    The search is over precision, float layers, token merging and back end. With `prune`, a detector is also
    tried on a smaller image, and with fewer decoder layers and queries. `options` are those of `export`
    that describe the model, such as `checkpoint` and `size`. With `candidates`, the bundle also gets files
    for TensorRT that hold the budget.

    `model` may be a bundle, which is then replaced unless there is an `output`. Without `calib` nothing is
    searched: what the bundle holds is timed, and the fastest becomes the default. With a GPU, its engines are
    built first, for every size or those in `size`. That needs no PyTorch.
    """
    require_threads(threads)
    budget = None if min_agreement == DEFAULT_MIN_AGREEMENT else min_agreement
    source = open_bundle(model) if isinstance(model, str | PathLike) and _is_bundle(model, calib) else None
    size = options.pop("size", None) if source and calib is None else None
    if source:
        _require_defaults(options, "A bundle's model is settled", "Leave that out, or name the model.")
    if source and calib is None:
        searching = {"output": output, "fp8": fp8, "min_agreement": budget}
        fix = f"Leave that out, or add {opt.calib('DIR')}."
        _require_defaults(searching, "Without images a bundle is only timed", fix)
        return _tune_bundle(source, backend, threads, size, merge=merge, prune=prune)
    if backend == "tensorrt":
        raise InputError(
            f"{opt.backend('tensorrt')} times the engines of a finished bundle, "
            "and takes no model or images.",
            f"Make the bundle with {call('tune', 'MODEL', calib='DIR')}, and name it on the board.",
        )
    if fixed := [name for name in _CHOSEN_BY_THE_SEARCH if name in options]:
        raise InputError(f"tune chooses {fixed[0]} itself.", "Leave it out, or use export.")
    if options.get("reuse"):
        raise InputError("tune searches on photos, and makes no token reuse.", "Leave it out, or use export.")
    if source and source.manifest.reuse and output is None:
        raise InputError(
            f"{source.path} has token reuse, which the tuned bundle would lack.",
            f"Name another folder with {opt.output}.",
        )
    if calib is None or min_agreement is None:
        raise InputError(
            "Unless it is given a bundle, tune needs images and a budget.",
            f"Pass {opt.calib('DIR')}, and a number as {opt.min_agreement}.",
        )
    require_reachable(min_agreement)
    backends = _backends(backend)
    list_images(Path(calib))
    model = os.fspath(model) if isinstance(model, PathLike) else model
    folder = ExportOptions(model, output=source if output is None else output).folder()
    require_free(folder)
    if find_gpu():
        warn(f"This times the CPU. For the GPU, then run {call('tune', str(folder), backend='tensorrt')}")

    named = backend != "auto" and backend
    search = step_of("tune", calib=calib, min_agreement=budget, backend=named, threads=threads, fp8=fp8)
    switches = {"merge": merge, "prune": prune, "candidates": candidates}
    search.options.update({name: False for name, is_on in switches.items() if not is_on})
    require_onnx_tooling()
    from vitexport.stages.candidates import add_candidates
    from vitexport.stages.staging import exact_copy
    from vitexport.stages.tuner import Tuner
    from vitexport.stages.winner import WinnerWriter

    with tempfile.TemporaryDirectory(prefix="vitexport-", ignore_cleanup_errors=True) as scratch:
        place = Path(scratch, "base")
        base = exact_copy(source, place) if source else export(model, output=place, calib=calib, **options)
        with creating(folder, base.manifest):
            pass  # A folder that cannot be written is refused now, and not after the search.

        data = read_calibration(base, Path(calib))
        held_out = HeldOut(base, data, min_agreement)
        is_detector = task_of(base.manifest).can_be_pruned
        pruner = (
            _pruner(base, None if source else ExportOptions(model, **options))
            if is_detector and prune
            else None
        )
        with (
            open_pipeline(base, RunSpec(FP32, "cpu", threads)) as baseline,
            Tuner(base, data, held_out, baseline, Path(scratch), threads, pruner) as tuner,
        ):
            tuner.search(backends, merge and not is_detector)
            writer = WinnerWriter(base, held_out, pruner, threads)
            while winner := tuner.best():
                with creating(folder, base.manifest) as draft:
                    has_files = writer.add(draft, tuner.configurations[winner], tuner.data)
                    if not (has_files and writer.holds_on_its_back_end(draft, winner)):
                        tuner.reject(winner, with_its_files=not has_files)
                        continue
                    unmerged = tuner.unmerged_int8() if candidates else None
                    for_board = Conversion(tuner.data, held_out=held_out, candidate=unmerged)
                    if candidates:
                        add_candidates(draft, for_board)
                    if fp8:
                        _add_fp8(draft, for_board)
                    draft.update(tuning=winner.as_tuning(threads), steps=_steps(base, search, bool(source)))
                    bundle = draft.commit()
                    break
            else:
                raise GateError("Not even FP32 holds its gate in OpenVINO here.", use_the_cpu())

    points = list(tuner.configurations)
    int8_speedup = _int8_speedup(points)
    samples = len(data.held_out.paths) * data.held_out.views
    _note_caveats(winner, int8_speedup, held_out.budget, samples)
    worth_having = sorted({*frontier(points), points[0], winner}, key=lambda point: point.speedup)
    return TuneReport(bundle, winner, worth_having, points, samples, int8_speedup)


def _steps(base: Bundle, search: Step, is_of_a_bundle: bool) -> tuple[Step, ...]:
    if is_of_a_bundle:
        return base.manifest.after(search).steps
    (exported,) = base.manifest.steps
    return (Step(function="tune", model=exported.model, options=exported.options | search.options),)


def _backends(backend: str) -> list[CpuBackend]:
    match backend:
        case "auto":
            return ["cpu", "openvino"] if has_openvino() else ["cpu"]
        case "cpu":
            return ["cpu"]
        case "openvino":
            require("openvino", extra="openvino")
            return ["openvino"]
    raise InputError(
        f"tune cannot time the back end {backend!r}.", "Choose from auto, cpu, openvino, tensorrt."
    )


def _is_bundle(model: StrPath, calib: StrPath | None) -> bool:
    """With images, a built-in model's name is that model, even beside a bundle that is called the same."""
    is_built_in = calib is not None and isinstance(model, str) and model in MODELS
    return os.path.isfile(Path(model, MANIFEST)) and not is_built_in  # noqa: PTH113


def _require_defaults(options: dict[str, Any], reason: str, fix: str) -> None:
    for name, value in options.items():
        if not is_default(name, value):
            raise InputError(f"{reason}, so it takes no {Option(name)}.", fix)


def _tune_bundle(
    bundle: Bundle, backend: str, threads: int | None, size: Sizes | None, *, merge: bool, prune: bool
) -> TuneReport:
    sizes = sizes_among(bundle, size)
    if (bundle.manifest.merging and not merge) or (bundle.manifest.pruning and not prune):
        what = "already merges tokens" if bundle.manifest.merging else "is already pruned"
        raise InputError(f"This bundle {what}.", f"Add {opt.calib('DIR')} to make it anew without.")
    gpu = find_gpu() if backend in ("auto", "tensorrt") else None
    if backend == "tensorrt" and gpu is None:
        raise MachineError(
            "Timing engines needs an NVIDIA GPU, and there is none here.", "Run this on the board."
        )
    if gpu:
        bundle, points, winner = race_engines(bundle, gpu, sizes)
    else:
        bundle, points, winner = race_on_cpu(bundle, _backends(backend), threads, sizes[0])
    by_speed = sorted(points, key=lambda point: point.speedup)
    return TuneReport(bundle, winner, by_speed, points, len(bundle.references()[1]), None)


def _pruner(base: Bundle, options: ExportOptions | None) -> "Pruner | None":
    """Without the options that it was exported with, the bundle itself says where its model is."""
    if not has_exporter():
        warn("Pruning is left out of the search, since the [export] extra is not installed.")
        return None

    from vitexport.models.loading import opened
    from vitexport.stages.pruning import Pruner

    @contextmanager
    def open_model(size: Size | None) -> Iterator["TorchModel"]:
        with ExitStack() as cleanup:
            if options is None:
                yield torch_model_of(base, cleanup, size)
                return
            request = replace(options.request(), size=base.manifest.at(size).preprocessing.size)
            request = replace(request, first_size=base.manifest.graph.size)
            with quiet():  # Its notes were given at the export.
                model = cleanup.enter_context(opened(request, options.model, base.manifest.input.shape[0]))
            yield model

    return Pruner(base, open_model)


def _add_fp8(draft: Draft, conversion: Conversion) -> None:
    """A refusal must not cost the whole search."""
    try:
        with draft.attempt():
            add_precision(draft, "fp8", conversion)
        if not draft.manifest.fp8:
            warn("FP8 is left out, since it misses the budget.")
    except InputError as error:
        warn(error.cause)


def _note_caveats(winner: Point, int8_speedup: float | None, budget: Budget, samples: int) -> None:
    if int8_speedup is not None and int8_speedup < WORTHWHILE:
        warn(f"INT8 is no faster than FP32 on this machine: {int8_speedup:.2f}x.")
    if winner.speedup * WORTHWHILE < 1:
        warn(
            f"The winner has {winner.speedup:.2f}x the speed of ONNX Runtime's FP32. "
            f"Try {opt.backend('cpu')}."
        )
    if not (winner.is_exact or budget.random_weights or budget.can_count_on(samples)):
        warn(
            f"{samples} held-out samples cannot show {budget.min_agreement:.1%} agreement, so the budget "
            f"rests on an estimate. The winner agrees on {winner.top1_agreement:.1%}. "
            f"Confirm it with {call('check', 'BUNDLE', data='DIR')}."
        )


def _int8_speedup(points: list[Point]) -> float | None:
    whole = [each for each in points if not (each.merge_tokens or each.pruning or each.float_layers)]
    fp32, int8 = ([each.speedup for each in whole if each.precision == name] for name in ("fp32", "int8"))
    return max(int8) / max(fp32) if int8 else None
