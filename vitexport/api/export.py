"""`vitexport.export`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import KW_ONLY, dataclass, fields
from functools import wraps
from inspect import signature
from numbers import Integral
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, get_args

from vitexport import extras, names
from vitexport.api.options import (
    Numbers,
    Sizes,
    parse_batch,
    parse_names,
    parse_opset,
    parse_schedule,
    parse_sizes,
)
from vitexport.bundle import (
    A_MODULE,
    RANDOM_WEIGHTS,
    Bundle,
    Draft,
    Manifest,
    Merging,
    Step,
    StrPath,
    Variant,
    creating,
    format_size,
    require_free,
    step_of,
)
from vitexport.data.calibration import calibration_data
from vitexport.data.datasets import list_images
from vitexport.data.labels import LabelFile
from vitexport.data.stretches import list_videos
from vitexport.data.text import read_prompts
from vitexport.errors import InputError, opt, require_choice, warn
from vitexport.media.transforms import NORMALISATIONS, Channels, Crop, Overrides
from vitexport.models.request import Request, Source, parse_start, parse_transform
from vitexport.names import BoxFormat, InitMethod, Interpolation, Precision, Scores, TaskName
from vitexport.stages.conversion import Conversion, HeldOut
from vitexport.stages.precision import add_precision
from vitexport.verify.decoding import add_decoding_checks
from vitexport.verify.gates import require_reachable

if TYPE_CHECKING:
    from torch import nn

P = ParamSpec("P")


@dataclass(frozen=True)
class ExportOptions:
    """The arguments of `export`, as they were given. docs/commands.md explains each."""

    model: "StrPath | nn.Module"
    _: KW_ONLY
    output: StrPath | None = None
    checkpoint: StrPath | None = None
    random_weights: bool = False
    fp16: bool = False
    int8: bool = False
    calib: StrPath | None = None
    size: Sizes | None = None
    batch: Numbers = 1
    labels: StrPath | Sequence[str] | None = None
    features: bool = False
    task: TaskName | None = None
    keep_output: str | int | None = None
    uint8_input: bool = False
    preprocessing: str | Callable[..., Any] | None = None
    mean: Channels | None = None
    std: Channels | None = None
    crop: Crop | None = None
    interpolation: Interpolation | None = None
    bit_depth: int | None = None
    entry: str | None = None
    trust_checkpoint: bool = False
    trust_remote_code: bool = False
    merge_tokens: int = 0
    merge_from: int = 0
    min_agreement: float | None = None
    frames: int | None = None
    frame_stride: int | None = None
    sampled_frames: int | None = None
    init_from: StrPath | None = None
    init: InitMethod | None = None
    keep_float: str | Sequence[str] | None = None
    fp8: bool = False
    merge_schedule: str | Mapping[int, int] | None = None
    channels: int | None = None
    prompts: StrPath | Sequence[str] | None = None
    scores: Scores | None = None
    box_format: BoxFormat | None = None
    opset: int | None = None
    heads: int | None = None
    epsilon: float | None = None
    reuse: bool = False

    def request(self) -> Request:
        """Which model to load."""
        source, start = Source.of(self.model), None
        checkpoint = None if self.checkpoint is None else Path(self.checkpoint)
        if self.init_from is not None:
            start, checkpoint = parse_start(fspath(self.init_from), source, checkpoint)
        given = {each.name: vars(self)[each.name] for each in fields(Request) if each.name in vars(self)}
        parsed: dict[str, Any] = {
            "checkpoint": checkpoint,
            "init_from": start,
            "prompts": None if self.prompts is None else read_prompts(self.prompts),
            "size": next(iter(parse_sizes(self.size)), None),
            "keep_output": None if self.keep_output is None else str(self.keep_output),
            "transform": self.transform(),
        }
        return Request(source, **given | parsed)

    def transform(self) -> Source | Callable[..., Any] | None:
        if (given := self.preprocessing) in (None, *NORMALISATIONS):
            return None
        return parse_transform(fspath(given) if isinstance(given, PathLike) else given)

    def overrides(self) -> Overrides:
        named = next((name for name in NORMALISATIONS if name == self.preprocessing), None)
        images = self.mean, self.std, self.crop, self.interpolation, self.bit_depth, self.channels
        return Overrides.parse(*images, named)

    def stated(self) -> set[str]:
        """The settings that these options state."""
        own = ("size", "task", "labels", "scores", "box_format", "preprocessing", "heads", "epsilon")
        given = {name for name in own if getattr(self, name) is not None} | {*self.overrides().given}
        given |= {"task"} if self.features else set()
        return given | {"preprocessing"} if {"mean", "std"} <= given else given

    def settings(self) -> dict[str, str | None]:
        """How the outputs are read, where the model does not say."""
        for name, choices in (("scores", Scores), ("box_format", BoxFormat)):
            if (given := getattr(self, name)) is not None:
                require_choice(name.replace("_", " "), given, get_args(choices))
        return {"scores": self.scores, "box_format": self.box_format}

    def folder(self) -> Path:
        if self.output is not None:
            return Path(self.output)
        return names.EXPORTS / Source.of(self.model).folder_name

    def precisions(self) -> list[Precision]:
        """Those besides FP32. Each is asked for by the option of its name."""
        return [each for each in names.PRECISIONS if getattr(self, each, False)]

    def merging(self) -> Merging | None:
        tokens, first_block = self.merge_tokens, self.merge_from
        if not all(isinstance(each, Integral) and each >= 0 for each in (tokens, first_block)):
            raise InputError(
                f"{opt.merge_tokens} and {opt.merge_from} count tokens and blocks.",
                "Pass whole numbers from 0.",
            )
        if first_block and not tokens:
            raise InputError(
                f"{opt.merge_from} says where merging starts.",
                f"Add {opt.merge_tokens('R')}, or leave it out.",
            )
        budget = self.min_agreement or names.DEFAULT_MERGING_AGREEMENT
        if self.merge_schedule is None:
            return Merging(tokens=tokens, first_block=first_block, min_agreement=budget) if tokens else None
        if tokens:
            raise InputError(
                f"{opt.merge_tokens} and {opt.merge_schedule} are two ways to merge.", "Pass one of them."
            )
        return Merging(schedule=parse_schedule(self.merge_schedule), min_agreement=budget)

    def step(self) -> Step:
        """With each path absolute, so that it can be run again from anywhere."""
        source, own = Source.of(self.model), {each.name: vars(self)[each.name] for each in fields(self)[2:]}
        given = {name: each for name, each in own.items() if not is_default(name, each)}
        if sizes := list(map(format_size, parse_sizes(self.size))):
            given["size"] = sizes if len(sizes) > 1 else sizes[0]
        if (transform := self.transform()) is not None:
            given["preprocessing"] = str(transform) if isinstance(transform, Source) else A_MODULE
        if self.init_from is not None:
            start = Path(self.init_from)
            given["init_from"] = str(start.absolute() if start.is_file() else Source.of(self.init_from))
        return step_of("export", A_MODULE if source.kind == "module" else str(source), **given)

    def require_fit_for_reuse(self) -> None:
        if self.merging():
            raise InputError(
                "Reuse keeps each token in its place, and merging moves them.",
                f"Use {opt.reuse(True)} for cameras, and merging in another bundle for photos.",
            )
        if parse_batch(self.batch) != range(1, 2):
            raise InputError(
                "With reuse, each camera's frame runs alone, on that camera's own state.",
                f"Leave out {opt.batch}.",
            )
        list_videos(None if self.calib is None else Path(self.calib))

    def require_each_used(self) -> None:
        """An option that would do nothing is a mistake."""
        precisions = self.precisions()
        has_budget = self.reuse or self.merging() or any(Variant(each).is_quantized for each in precisions)
        if self.min_agreement is not None and not has_budget:
            raise InputError(
                "Only INT8, FP8, token merging and reuse have a budget.",
                f"Add {opt.int8(True)}, or leave out {opt.min_agreement}.",
            )
        if parse_names(self.keep_float) and not precisions:
            raise InputError(
                "In FP32 every layer is float.",
                f"Add {opt.int8(True)} or {opt.fp16(True)}, or leave out {opt.keep_float}.",
            )


def is_default(name: str, value: object) -> bool:
    """The command passes a number as its text."""
    return str(value) == str(getattr(ExportOptions, name, None))


def _with_arguments_of(
    record: Callable[P, ExportOptions],
) -> Callable[[Callable[[ExportOptions], Bundle]], Callable[P, Bundle]]:
    """Callers, `help` and type checkers see the record's fields as the function's own keywords."""

    def decorate(function: Callable[[ExportOptions], Bundle]) -> Callable[P, Bundle]:
        @wraps(function)
        def public(*args: P.args, **kwargs: P.kwargs) -> Bundle:
            return function(record(*args, **kwargs))

        vars(public)["__signature__"] = signature(record).replace(return_annotation=Bundle)
        return public

    return decorate


@_with_arguments_of(ExportOptions)
def export(options: ExportOptions) -> Bundle:
    """Write a bundle, by default to exports/MODEL. Each argument is an option of the onnx command.

    `model` is a built-in name, "timm:NAME", "hf:REPO_OR_FOLDER", "file.py:callable", "file.onnx" or a module.
    An earlier bundle in that folder is replaced only once every stage has passed its gate.
    """
    # What can be refused is refused before the slow work.
    request, batches, labels = options.request(), parse_batch(options.batch), options.labels
    overrides = options.overrides()
    settings, opset = options.settings(), parse_opset(options.opset, for_fp8=options.fp8)
    given_labels = LabelFile.read(Path(labels)) if isinstance(labels, str | PathLike) else labels
    require_reachable(options.min_agreement)
    merging, images = options.merging(), None if options.calib is None else Path(options.calib)
    options.require_each_used()
    if options.reuse:
        options.require_fit_for_reuse()
    step, sizes = options.step(), parse_sizes(options.size)
    if images:
        list_images(images)
    require_free(folder := options.folder())
    extras.require_exporter()
    from vitexport.stages.exporting import Plan, add_exact_model
    from vitexport.stages.merging import add_merging
    from vitexport.stages.reuse import add_reuse, require_reusable

    if options.random_weights:
        warn(RANDOM_WEIGHTS)
    plan = Plan(
        request=request,
        module=options.model,
        sizes=sizes,
        batches=batches,
        overrides=overrides,
        uint8_input=options.uint8_input,
        labels=given_labels,
        settings=settings,
        stated=options.stated(),
        images=images,
        merges=bool(merging),
    )
    with ExitStack() as stack:
        data = None

        def create(manifest: Manifest) -> Draft:
            nonlocal data
            if options.reuse:
                require_reusable(manifest)
            if options.int8 or options.fp8 or (images and (merging or options.precisions())):
                # FP16 only takes ranges from reuse's videos, so it does not matter that they are few.
                with extras.quiet() if options.reuse and options.precisions() == ["fp16"] else nullcontext():
                    data = calibration_data(images, manifest.preprocessing, batches[0])
            manifest = manifest.model_copy(update={"opset": opset}).after(step)
            return stack.enter_context(creating(folder, manifest))

        draft = add_exact_model(plan, create)
        add_decoding_checks(draft, data)
        held_out = None
        if merging:
            held_out = HeldOut(draft, data, merging.min_agreement)
            add_merging(draft, held_out, merging)
        conversion = Conversion(data, options.min_agreement, parse_names(options.keep_float), held_out)
        for precision in options.precisions():
            add_precision(draft, precision, conversion)
        if options.reuse and images:
            add_reuse(draft, images, options.min_agreement or names.DEFAULT_MIN_AGREEMENT)
        return draft.commit()
