"""The whole of bundle.json. Released bundles must keep opening: add fields only with defaults."""

from collections.abc import Callable
from typing import Any

from pydantic import (
    Field,
    PositiveInt,
    model_validator,
)

from vitexport.bundle.names import (
    DEFAULT_MIN_AGREEMENT,
    OUTPUT,
    PRECISIONS,
    REFERENCE,
    TASKS,
    Medium,
    Precision,
    Scores,
    TaskName,
)
from vitexport.bundle.outputs import Layout, Output, Postprocessing
from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.records import (
    MAX_BATCH,
    Check,
    File,
    FileName,
    Fingerprint,
    Fp8,
    Fraction,
    Merging,
    Quantization,
    Record,
    Step,
    Streaming,
    TensorSpec,
    Tuning,
    Weights,
)
from vitexport.bundle.variants import CANDIDATES, ENCODERS, FP32, UNMERGED, Form, Variant, weights_name
from vitexport.targets import OLDEST

FORMAT_VERSION = 3
"""The newest. A bundle is written in the oldest that can describe it."""


def size_key(task: TaskName) -> str:
    """The key of bundle.json that holds the length of a task's one vector."""
    return {"classify": "classes", "embed": "embedding_size", "regress": "value_count"}.get(
        task, f"{task}_size"
    )


class Manifest(Record):
    format_version: int = 1
    vitexport_version: str
    model: str
    weights: Weights
    input: TensorSpec
    preprocessing: Preprocessing
    task: TaskName
    classes: PositiveInt | None
    embedding_size: PositiveInt | None = None
    """In place of `classes`, for a model without a classifier."""
    value_count: PositiveInt | None = None
    """In place of `classes`, for a regression model."""
    outputs: tuple[Output, ...] = ()
    """In the files' order. There are none where the model gives one vector, `logits`."""
    postprocessing: Postprocessing | None = None
    scores: Scores = "softmax"
    prompts: tuple[str, ...] | None = None
    """The texts that a zero-shot model's head was made from."""
    labels: tuple[str, ...] | None = None
    class_ids: tuple[str, ...] | None = None
    """WordNet ids, in the order of the labels."""
    kept_output: str | None = None
    """Which of the module's outputs `keep_output` named."""
    opset: int = OLDEST.opset
    rewrites: dict[str, int] = Field(default_factory=dict)
    not_in_tensorrt: tuple[str, ...] = ()
    """Operators of the model that TensorRT lacks."""
    quantization: Quantization | None = None
    fp8: Fp8 | None = None
    keep_float: dict[Precision, tuple[str, ...]] = Field(default_factory=dict)
    """The names that `keep_float` gave, for each precision that had any."""
    merging: Merging | None = None
    tuning: Tuning | None = None
    candidate_agreement: Fraction | None = None
    """The budget that the candidates for TensorRT were held to."""
    candidate_fingerprints: tuple[Fingerprint, ...] = ()
    """Of their images, where `quantization` is not there to hold them."""
    sampled_frames: PositiveInt | None = None
    """For a ViViT with uniform frame sampling, how many of a clip's frames it embeds."""
    streaming: Streaming | None = None
    fast_decoding: dict[Medium, Check] = Field(default_factory=dict)
    """How the model's outputs after fast decoding compared with those after exact decoding."""
    steps: tuple[Step, ...] = ()
    """How it was made. Earlier releases did not record that."""
    files: dict[FileName, File] = Field(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _with_task(cls, content: Any, validate: Callable[[Any], "Manifest"]) -> "Manifest":
        """Earlier releases told the task only by which size they set."""
        if not isinstance(content, dict) or "task" in content:
            return validate(content)
        task = next((each for each in TASKS if content.get(size_key(each))), TASKS[0])
        manifest = validate(content | {"task": task})
        manifest.model_fields_set.discard("task")
        return manifest

    @model_validator(mode="after")
    def _parts_agree(self) -> "Manifest":
        count = self.classes if self.outputs else None if self.embedding_size else self.output_size
        if any(names is not None and len(names) != count for names in (self.labels, self.class_ids)):
            raise ValueError(f"the labels do not number {count}")
        recipe = self.preprocessing
        if (self.input.shape[1:], self.input.dtype) != (recipe.sample_shape, recipe.dtype):
            raise ValueError("the input's shape is not the preprocessing's size")
        if not 0 < len(self.input.batches) <= self.input.batches[-1] <= MAX_BATCH:
            raise ValueError(f"the batch is not from 1 to {MAX_BATCH}")
        if not self.outputs and [each for each in TASKS if getattr(self, size_key(each), None)] != [
            self.task
        ]:
            raise ValueError("it needs one of classes, embedding_size and value_count")
        if self.streaming and (not recipe.frames or recipe.frames % self.streaming.step_frames):
            raise ValueError("a clip is not a whole number of time steps")
        return self

    @property
    def output_size(self) -> int:
        """How many values the model gives for one sample."""
        return self.layout.width

    @property
    def layout(self) -> Layout:
        size = getattr(self, size_key(self.task), None) or 1
        return Layout(self.outputs or (Output(name=OUTPUT, shape=(size,)),))

    def tensors(self, variant: Variant) -> tuple[TensorSpec, list[TensorSpec]]:
        """Its input and its outputs. An encoder by itself is always at batch 1."""
        takes, shapes = self.input, {each.name: each.shape for each in self.layout.outputs}
        if self.streaming and variant.part in ENCODERS:
            (_, frames, *frame), step = takes.shape, self.streaming.step_frames
            if variant.part == "spatial":
                takes = TensorSpec(dtype=takes.dtype, shape=(1, step, *frame))
                shapes = {OUTPUT: (self.streaming.width,)}
            else:
                takes = TensorSpec(shape=(1, frames // step, self.streaming.width))
        return takes, [
            TensorSpec(name=name, shape=(takes.shape[0], *shape), max_batch=takes.max_batch)
            for name, shape in shapes.items()
        ]

    def variants(self, precision: Precision, form: Form | None = None) -> list[Variant]:
        """The whole model, and then its streaming form if it has one."""
        whole = Variant(precision, form=form)
        return [whole, Variant(precision, "streaming")] if self.streaming else [whole]

    def without_lossy_files(self) -> "Manifest":
        """It lists no files at all, until the exact ones are recorded again."""
        lossy = (
            "quantization",
            "fp8",
            "keep_float",
            "merging",
            "tuning",
            "candidate_agreement",
            "candidate_fingerprints",
        )
        return Manifest.model_validate(self.model_dump(exclude={*lossy, "files", "format_version"}))

    def merging_of(self, variant: Variant) -> Merging | None:
        return None if variant.form else self.merging

    def calibration_of(self, variant: Variant) -> Quantization | Fp8 | None:
        made: dict[str, Quantization | Fp8 | None] = {"int8": self.quantization, "fp8": self.fp8}
        return made.get(variant.name)

    @property
    def candidates(self) -> list[Variant]:
        return [each for each in CANDIDATES if each.onnx in self.files]

    @property
    def oldest_format(self) -> int:
        """Earlier releases would misread these, and must be told to upgrade."""
        is_imported, is_lowered = self.weights.origin == "onnx", self.opset != OLDEST.opset
        if self.outputs or self.preprocessing.needs_format_3 or is_imported or is_lowered:
            return 3
        has_schedule = self.merging and self.merging.schedule
        return 2 if has_schedule or self.fp8 or self.candidates or "fp8" in self.keep_float else 1

    def parts(self, precision: Precision) -> list[Variant]:
        return [part for variant in self.variants(precision) for part in variant.parts]

    @property
    def class_names(self) -> tuple[str, ...]:
        """The labels, or without any the indices."""
        return self.labels or tuple(map(str, range(self.classes or 0)))

    @property
    def precisions(self) -> list[Precision]:
        return [precision for precision in PRECISIONS if Variant(precision).onnx in self.files]

    @property
    def exact(self) -> Variant:
        """The one that gives PyTorch's outputs."""
        return UNMERGED if self.merging else FP32

    @property
    def default_agreement(self) -> float:
        """The budget for INT8 or FP8 where none is given: the one that was asked for before."""
        lossy = self.quantization or self.fp8 or self.merging
        return lossy.min_agreement if lossy else DEFAULT_MIN_AGREEMENT

    @property
    def has_fp16_scales(self) -> bool:
        """With them TensorRT stores a product's integer sums in FP16, where they overflow."""
        return self.quantization is not None and self.quantization.scale_type == "fp16"

    @property
    def random_weights(self) -> bool:
        return self.weights.origin == "random"

    @property
    def was_a_module(self) -> bool:
        """So its name does not say where to find it."""
        return self.weights.origin == "module" and ".py:" not in self.model

    @property
    def checkpoint(self) -> str | None:
        """The file of weights, if it was named beside the model, and is not the model's own folder."""
        weights = self.weights
        model = weights.started_from.model if weights.started_from else self.model
        is_own = weights.source == model.removeprefix("hf:")
        return weights.source if weights.origin == "checkpoint" and not is_own else None

    def size_of(self, name: str) -> int:
        """With its external weights."""
        return sum(self.files[each].size for each in (name, weights_name(name)) if each in self.files)

    def check_of(self, name: str) -> Check | None:
        """The two encoders are checked together, and the first keeps the result."""
        return self.files[name.replace("-temporal.", "-spatial.")].check

    def after(self, step: Step) -> "Manifest":
        return self if self.steps[-1:] == (step,) else self.model_copy(update={"steps": (*self.steps, step)})

    @property
    def original(self) -> str:
        """What the model was before it was exported, and so what every check goes back to."""
        return "the original ONNX file" if self.weights.origin == "onnx" else "PyTorch"

    @property
    def untrained(self) -> tuple[str, ...]:
        """Parts of a model whose other weights are real."""
        return self.weights.started_from.untrained if self.weights.started_from else ()

    @property
    def complete(self) -> bool:
        parts = [part for each in self.precisions for part in self.parts(each)]
        needed = {
            REFERENCE,
            FP32.onnx,
            self.exact.onnx,
            *(name for each in parts for name in (each.onnx, each.cpu_onnx)),
        }
        int8_parts = {
            bool(self.quantization),
            "int8" in self.precisions,
            Variant("int8").cpu_onnx in self.files,
        }
        return needed <= set(self.files) and len(int8_parts) == 1
