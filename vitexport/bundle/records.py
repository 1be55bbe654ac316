"""The contents of bundle.json. Released bundles must keep opening: add fields only with defaults."""

from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from vitexport.bundle.names import (
    DEFAULT_MIN_AGREEMENT,
    INPUT,
    OUTPUT,
    PRECISIONS,
    REFERENCE,
    TASKS,
    CpuBackend,
    InitMethod,
    Interpolation,
    Medium,
    Outcome,
    Precision,
    TaskName,
)
from vitexport.bundle.variants import CANDIDATES, ENCODERS, FP32, UNMERGED, Encoder, Form, Variant
from vitexport.phrases import counted

FORMAT_VERSION = 2
"""The newest. A bundle is written in the oldest that can describe it."""
MAX_BATCH = 256
MAX_FRAMES = 256

# No separators, so that a manifest cannot point outside its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]
Fingerprint = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{80}$")]
Size = tuple[PositiveInt, PositiveInt]
"""Height and width."""
Fraction = Annotated[float, Field(gt=0, le=1)]


class Record(BaseModel):
    # Fields of a later release are carried along, so that rewriting a bundle does not erase them.
    model_config = ConfigDict(frozen=True, extra="allow")


class Start(Record):
    """The image model that a ViViT was made from. The weights' origin is that model's."""

    model: str
    method: InitMethod
    untrained: tuple[str, ...] = ()
    """The parts that it could not fill."""


class Weights(Record):
    origin: Literal["published", "checkpoint", "random", "module"]
    source: str | None = None
    """The URL or path of the file."""
    sha256: str | None = None
    entry: str | None = None
    """Where in the file the tensors were, such as `state_dict_ema`."""
    started_from: Start | None = None


class TensorSpec(Record):
    """An input or an output of a model."""

    name: str = INPUT
    dtype: Literal["float32", "uint8"] = "float32"
    shape: tuple[PositiveInt, ...]
    """With the smallest batch."""
    max_batch: PositiveInt | None = None
    """Only where the batch is a range."""

    @property
    def batches(self) -> range:
        return range(self.shape[0], (self.max_batch or self.shape[0]) + 1)

    def batched(self, size: int) -> tuple[int, ...]:
        return (size, *self.shape[1:])


class Preprocessing(Record):
    """Resize, crop the centre to `size`, and normalise."""

    size: Size
    short_side: PositiveInt | None
    """Resize to this, keeping the proportions."""
    cover: Size | None = None
    """Or resize, keeping the proportions, until this box is just covered."""
    squash: Size | None = None
    """Or resize to exactly this. Without any of the three, it is `size`."""
    crop_rounding: Literal["nearest", "down"] = "nearest"
    """Where an odd margin puts the crop: torchvision rounds to nearest, and transformers down."""
    interpolation: Interpolation
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    normalise_in_graph: bool = False
    """The model takes the bytes themselves, channels last."""
    frames: Annotated[int, Field(ge=1, le=MAX_FRAMES)] | None = None
    """For a video model, how many make a clip."""
    frame_stride: PositiveInt = 1
    """A clip takes one in so many of a video's frames."""
    bit_depth: Annotated[int, Field(ge=8, le=32)] | None = None
    """How many bits are in use in images that are stored in 16 or more, and do not say."""

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (*self._time_axis, *self.size, 3) if self.normalise_in_graph else self.normalised_shape

    @property
    def normalised_shape(self) -> tuple[int, ...]:
        """A sample as PyTorch takes it."""
        return (*self._time_axis, 3, *self.size)

    @property
    def _time_axis(self) -> tuple[int, ...]:
        return (self.frames,) if self.frames else ()

    @property
    def dtype(self) -> Literal["float32", "uint8"]:
        return "uint8" if self.normalise_in_graph else "float32"

    def __str__(self) -> str:
        box = self.cover or self.squash or self.size
        resize = f"{'to cover' if self.cover else 'to'} {format_size(box)}"
        if self.short_side:
            resize = f"of the short side to {self.short_side}"
        crop = f", centre crop to {format_size(self.size)}"
        squashed = not (self.short_side or self.cover) and box == self.size
        mean, std = (",".join(f"{value:.6g}" for value in values) for values in (self.mean, self.std))
        depth = f"{self.bit_depth}-bit images, " if self.bit_depth else ""
        return (
            f"{depth}{self.interpolation} resize {resize}{'' if squashed else crop}, mean {mean}, std {std}"
        )


def format_size(size: tuple[int, int]) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"


class Check(Record):
    """How one stage compared with its reference, and what the verdict rests on."""

    precision: Precision
    backend: str
    how: str
    """What really ran."""
    reference: str
    samples: int
    top1_agreement: float
    """For embeddings, how often an image's nearest neighbour is the reference's."""
    cosine: float
    max_abs_error: float
    noise: float
    """The relative error: the RMS error of the outputs, over how much they differ between images."""
    passed: bool
    """False only where the verdict is `fail`."""
    basis: str
    top1: float | None = None
    streaming: bool = False
    """Whether the spatial and temporal encoders ran apart."""
    verdict: Outcome | None = None
    """This and the interval are missing only from checks that earlier releases recorded."""
    agreement_interval: tuple[float, float] | None = None
    more_images: int | None = None
    """About how many would settle an inconclusive verdict."""
    caveat: str | None = None
    """For a file that holds only for images like those that it was made with."""
    form: Form | None = None

    @property
    def variant(self) -> Variant:
        return Variant(self.precision, "streaming" if self.streaming else "whole", self.form)

    @property
    def how_to_settle(self) -> str | None:
        if self.verdict != "inconclusive":
            return None
        if self.more_images is None:
            return "More images are unlikely to settle it."
        return f"About {counted(self.more_images, 'more image')} would settle it."


class File(Record):
    sha256: str
    size: int
    check: Check | None = None
    reference_noise: float | None = None
    """An INT8 or merging file's relative error on reference.npz, which later checks on it are held to."""


class Quantization(Record):
    calibration: str
    """The folder, or `built-in`."""
    calibration_sha256: str
    calibration_pictures: int
    held_out_pictures: int
    min_agreement: Fraction
    int8_layers: tuple[str, ...]
    float_layers: tuple[str, ...]
    """The layers that were kept in float to hold the budget."""
    int8_share: float | None = None
    """Of all the model's multiply-adds."""
    int8_layers_by_half: dict[Encoder, tuple[str, ...]] = {}
    scale_type: Literal["fp16", "fp32"] = "fp16"
    """Of the Q/DQ scales in TensorRT's file. Only bundles from before this field have FP16 ones."""
    built_in_added: int = 0
    """How many built-in photos joined the user's images, which alone were too narrow."""
    fingerprints: tuple[Fingerprint, ...] = ()
    """Of the calibration and held-out images, so that a check knows them again."""

    def int8_layers_of(self, variant: Variant) -> tuple[str, ...]:
        return self.int8_layers_by_half.get(variant.encoder, ()) if variant.encoder else self.int8_layers


class Fp8(Record):
    calibration: str
    """The folder, or `built-in`."""
    min_agreement: Fraction
    layers: tuple[str, ...]
    float_layers: tuple[str, ...]
    attention: bool
    """Whether attention's two products are FP8 too."""


class Merging(Record):
    tokens: NonNegativeInt = 0
    """How many each block merges away, by ToMe."""
    first_block: NonNegativeInt = 0
    schedule: dict[NonNegativeInt, PositiveInt] = {}
    """In place of those two: the blocks that merge, and how many tokens each keeps."""
    min_agreement: Fraction

    @property
    def as_option(self) -> str:
        return ",".join(f"{block}:{kept}" for block, kept in self.schedule.items())

    def __str__(self) -> str:
        if self.schedule:
            return f"tokens by the schedule {self.as_option}"
        start = f" from block {self.first_block}" * bool(self.first_block)
        return f"{counted(self.tokens, 'token')} a block{start}"


class Tuning(Record):
    """What `tune` found fastest, which then runs by default."""

    precision: Precision
    backend: CpuBackend
    threads: int | None
    speedup: float
    """Over the unmerged FP32 model in ONNX Runtime, on the machine that was tuned on."""


class Streaming(Record):
    """What a factorised encoder's spatial encoder takes and gives."""

    step_frames: PositiveInt
    width: PositiveInt
    """Of the vector that a time step becomes."""


def size_key(task: TaskName) -> str:
    """The key of bundle.json that holds the output's size. The one that is set says what the task is."""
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
    classes: PositiveInt | None
    embedding_size: PositiveInt | None = None
    """In place of `classes`, for a model without a classifier."""
    value_count: PositiveInt | None = None
    """In place of `classes`, for a regression model."""
    scores: Literal["softmax", "sigmoid", "given"] = "softmax"
    """How the outputs become scores. They are given if the model ends in one of the two itself."""
    labels: tuple[str, ...] | None = None
    class_ids: tuple[str, ...] | None = None
    """WordNet ids, in the order of the labels."""
    kept_output: str | None = None
    """Which of the module's outputs `keep_output` named."""
    rewrites: dict[str, int] = {}
    not_in_tensorrt: tuple[str, ...] = ()
    """Operators of the model that TensorRT lacks."""
    quantization: Quantization | None = None
    fp8: Fp8 | None = None
    keep_float: dict[Precision, tuple[str, ...]] = {}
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
    fast_decoding: dict[Medium, Check] = {}
    """How the model's outputs after fast decoding compared with those after exact decoding."""
    files: dict[FileName, File] = {}

    @model_validator(mode="after")
    def _parts_agree(self) -> "Manifest":
        count = None if self.embedding_size else self.output_size
        if any(names is not None and len(names) != count for names in (self.labels, self.class_ids)):
            raise ValueError(f"the labels do not number {count}")
        recipe = self.preprocessing
        if (self.input.shape[1:], self.input.dtype) != (recipe.sample_shape, recipe.dtype):
            raise ValueError("the input's shape is not the preprocessing's size")
        if not 0 < len(self.input.batches) <= self.input.batches[-1] <= MAX_BATCH:
            raise ValueError(f"the batch is not from 1 to {MAX_BATCH}")
        if len(self._output_sizes) != 1:
            raise ValueError("it needs one of classes, embedding_size and value_count")
        if self.streaming and (not recipe.frames or recipe.frames % self.streaming.step_frames):
            raise ValueError("a clip is not a whole number of time steps")
        return self

    @property
    def _output_sizes(self) -> dict[TaskName, int]:
        return {task: size for task in TASKS if (size := getattr(self, size_key(task), None))}

    @property
    def task(self) -> TaskName:
        return next(iter(self._output_sizes))

    @property
    def output_size(self) -> int:
        return sum(self._output_sizes.values())

    def tensors(self, variant: Variant) -> tuple[TensorSpec, TensorSpec]:
        """Its input and its output. An encoder by itself is always at batch 1."""
        takes, width = self.input, self.output_size
        if self.streaming and variant.part in ENCODERS:
            (_, frames, *frame), step = takes.shape, self.streaming.step_frames
            if variant.part == "spatial":
                takes, width = TensorSpec(dtype=takes.dtype, shape=(1, step, *frame)), self.streaming.width
            else:
                takes = TensorSpec(shape=(1, frames // step, self.streaming.width))
        return takes, TensorSpec(name=OUTPUT, shape=(takes.shape[0], width), max_batch=takes.max_batch)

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
        """Releases that read only format 1 would misread these, and must be told to upgrade."""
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
