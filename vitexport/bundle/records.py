"""The parts of bundle.json. Released bundles must keep opening: add fields only with defaults."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints

from vitexport.bundle.variants import Form, Variant
from vitexport.names import BoxFormat, CpuBackend, InitMethod, Interpolation, Outcome, Precision
from vitexport.phrases import counted
from vitexport.results import Result

MAX_BATCH = 256
MAX_FRAMES = 256

# No separators, so that a manifest cannot point outside its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]
Fingerprint = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{80}$")]
Size = tuple[PositiveInt, PositiveInt]
"""Height and width."""
Fraction = Annotated[float, Field(gt=0, le=1)]


class Record(pydantic.BaseModel):
    # Fields of a later release are carried along, so that rewriting a bundle does not erase them.
    model_config = pydantic.ConfigDict(frozen=True, extra="allow")


class Start(Record):
    """The image model that a ViViT was made from. The weights' origin is that model's."""

    model: str
    method: InitMethod
    untrained: tuple[str, ...] = ()
    """The parts that it could not fill."""


class Training(Record):
    """What a checkpoint states beside its weights."""

    mean: tuple[FiniteFloat, ...] | None = None
    std: tuple[PositiveFloat, ...] | None = None
    crop: Annotated[float, Field(ge=0.25, le=1)] | None = None
    crop_mode: Literal["center", "squash", "border"] | None = None
    interpolation: Interpolation | None = None
    size: Size | None = None
    classes: tuple[str, ...] | None = None
    model: str | None = None
    is_timms: bool = False
    """Whether timm's script saved it, in which case what it leaves out is that model's default."""

    def normalisation(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """Its mean and std, if they are an image's. A lone number may as well be a regression target's."""
        if not (self.mean and self.std and min(self.mean) >= 0 and max(*self.mean, *self.std) <= 1):
            return None
        repeats = channels if self.is_timms and len(self.mean) == 1 else 1
        return (self.mean * repeats, self.std * repeats) if len(self.mean) * repeats == channels else None


class Weights(Record):
    origin: Literal["published", "checkpoint", "random", "module", "onnx"]
    source: str | None = None
    """The URL or path of the file."""
    sha256: str | None = None
    entry: str | None = None
    """Where in the file the tensors were, such as `state_dict_ema`."""
    started_from: Start | None = None
    heads: PositiveInt | None = None
    epsilon: PositiveFloat | None = None
    """This and `heads` are a built-in model's, where the user gave them."""
    training: Training | None = Field(default=None, exclude=True)


class Postprocessing(Record):
    """How outputs become boxes, masks or depths. Each task reads the fields that concern it."""

    box_format: BoxFormat = "cxcywh"
    boxes_in_pixels: bool = False
    """Of the model's input. Otherwise they are fractions of it."""
    has_no_object_class: bool = False
    """Whether the last logit stands for no object."""
    best_class_only: bool = True
    """Otherwise one query may give a box for each of several classes."""
    top_k: PositiveInt | None = None
    """How many of those are ranked. By default, as many as there are queries."""
    nms_iou: Fraction | None = None
    """Of two boxes of one class that overlap by more, only the better is kept. DETR's kin need none."""
    clips_boxes: bool = False
    """To the image, as the model's own library does."""
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    mask_grid: Size | None = None
    """What an object's mask is enlarged to, bilinearly, before it is resized to the image."""
    mask_resizing: Literal["bilinear", "nearest"] = "bilinear"
    """From there, or from its own size, to the image's."""
    scores_masks: bool = False
    """Whether an object's score is its class's times the mean probability inside its mask, on that grid."""
    skeleton: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()
    """The keypoints that a drawing joins."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """Of a depth map, to the image's size."""
    depth_kind: Literal["metric", "relative", "inverse"] | None = None
    """Metres, distance in no unit, or a map in which larger is nearer. None where nothing states it."""
    reciprocal: bool = False
    """Whether the depth is one over the network's map, once that is enlarged."""
    stability: tuple[PositiveFloat, Fraction] | None = None
    """SAM 2 drops its first mask if, cut at minus and plus that logit, it overlaps itself by less than so."""
    first_label: Literal[0, 1] = 0
    """What class 0 is in a label PNG. ADE20K's keep 0 for pixels that have no class."""


class Check(Record, Result):
    """How one stage compared with its reference, and what the verdict rests on."""

    precision: Precision
    backend: str
    how: str
    """What really ran."""
    reference: str
    samples: int
    top1_agreement: float
    """In the task's own terms: for a detector it is the mAP, with the reference's boxes as the truth."""
    cosine: float
    max_abs_error: float
    noise: float
    """The relative error: the RMS error of the outputs, over how much they differ between images."""
    passed: bool
    """False only where the verdict is `fail`."""
    basis: str
    top1: float | None = None
    metrics: dict[str, float] | None = None
    """On labelled data, where top-1 does not apply: mAP, mIoU or k-nearest-neighbour accuracy."""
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
    size: Size | None = None
    """Which of a bundle's several input sizes ran."""

    @property
    def variant(self) -> Variant:
        return Variant(self.precision, self.form)

    @property
    def how_to_settle(self) -> str | None:
        if self.verdict != "inconclusive":
            return None
        if self.more_images is None:
            return "More images are unlikely to settle it."
        images = counted(self.more_images, "more image") + " of those proportions" * bool(self.size)
        return f"About {images} would settle it."


class AnswerCheck(Record, Result):
    """How `predict` compared with the model's own library, from the image file to the final answer."""

    library: str
    how: str
    """What really ran."""
    samples: int
    agreement: float
    measure: str
    """What the agreement is a fraction of."""
    verdict: Outcome | None
    """None where a difference is meant, and so is only reported."""
    basis: str
    chosen: tuple[str, ...] = ()
    """The settings in which the user departed from the library."""
    library_top1: float | None = None
    library_metrics: dict[str, float] | None = None
    """On labelled data, as a check's `top1` and `metrics`."""

    @property
    def passed(self) -> bool:
        return self.verdict != "fail"

    def __str__(self) -> str:
        return (
            f"against {self.library} on {counted(self.samples, 'image')}, {self.agreement:.1%} {self.measure}"
        )


class File(Record):
    sha256: str
    size: int
    check: Check | None = None
    reference_noise: float | None = None
    """An INT8 or merging file's relative error on reference.npz, which later checks on it are held to."""
    weights: FileName | None = None
    """The file of its external weights, which the graphs of several sizes share."""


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
    int8_layers_by_graph: dict[str, tuple[str, ...]] = {}
    """For each graph that has only some of them."""
    cpu_only_layers: tuple[str, ...] = ()
    """Small ones that are INT8 in the CPU's file as well, such as the patch embedding."""
    bfloat16: bool = False
    """Whether the CPU's file also held the budget in OpenVINO with bfloat16 for all that is not INT8."""
    scale_type: Literal["fp16", "fp32"] = "fp32"
    """Of the Q/DQ scales in TensorRT's file."""
    built_in_added: int = 0
    """How many built-in photos joined the user's images, which alone were too narrow."""
    fingerprints: tuple[Fingerprint, ...] = ()
    """Of the calibration and held-out images, so that a check knows them again."""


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
    """How many each block merges away. An export turns it into a schedule; in a bundle, it means ToMe."""
    first_block: NonNegativeInt = 0
    schedule: dict[NonNegativeInt, PositiveInt] = {}
    """In place of those two: the blocks that merge, and how many tokens each keeps."""
    of_tokens: PositiveInt | None = None
    """How many the first input size starts with. Any other size keeps the same fractions of its own."""
    min_agreement: Fraction

    @property
    def as_option(self) -> str:
        return ",".join(f"{block}:{kept}" for block, kept in self.schedule.items())

    def __str__(self) -> str:
        if self.schedule:
            return f"tokens by the schedule {self.as_option}"
        start = f" from block {self.first_block}" * bool(self.first_block)
        return f"{counted(self.tokens, 'token')} a block{start}"


class Pruning(Record):
    """What a detector does without. Its graph still takes and gives tensors of the same shapes."""

    scale: Fraction = 1
    """Of the input's sides. The graph itself shrinks the image."""
    decoder_layers: PositiveInt | None = None
    """How many are kept, from the first."""
    queries: tuple[NonNegativeInt, ...] | None = None
    """Those that are kept."""
    min_agreement: Fraction

    def __str__(self) -> str:
        parts = [f"{self.scale:.0%} of each side"] * (self.scale < 1)
        parts += [counted(self.decoder_layers, "decoder layer")] if self.decoder_layers else []
        parts += [f"{len(self.queries)} of the queries"] if self.queries else []
        return ", ".join(parts)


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


class Step(Record):
    """One call that made or changed a bundle."""

    function: Annotated[str, StringConstraints(pattern=r"^[a-z_]+$")]
    model: str | None = None
    """None where it was given the bundle itself."""
    options: dict[Annotated[str, StringConstraints(pattern=r"^[a-z][a-z\d_]*$")], Any] = {}
    """Those that were not left at their defaults, in forms that the command takes too."""


def first_fault(error: pydantic.ValidationError) -> str:
    """Where a file's content is wrong, and how."""
    fault = error.errors()[0]
    where = ".".join(map(str, fault["loc"]))[:200] or "its top level"
    return f"{where} ({fault['msg']})"
