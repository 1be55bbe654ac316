"""The contents of bundle.json. Released bundles must keep opening: add fields only with defaults."""

from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from vitexport.bundle.names import INT8_CPU, PRECISIONS, REFERENCE, Precision, onnx_name

FORMAT_VERSION = 1

# No separators, so that a manifest cannot point outside its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Weights(Record):
    origin: Literal["published", "checkpoint", "random", "module"]
    source: str | None = None
    """The URL or path of the file."""
    sha256: str | None = None
    entry: str | None = None
    """Where in the file the tensors were, such as `state_dict_ema`."""


class Input(Record):
    name: str = "input"
    dtype: Literal["float32"] = "float32"
    shape: tuple[PositiveInt, ...]


class Preprocessing(Record):
    size: tuple[PositiveInt, PositiveInt]
    """Height and width."""
    short_side: PositiveInt | None
    """Resize to this, then crop the centre. None squashes the whole picture to `size`."""
    interpolation: Literal["bilinear", "bicubic"]
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class Check(Record):
    """How one stage compared with its reference, and what the verdict rests on."""

    precision: Precision
    backend: str
    how: str
    """What really ran."""
    reference: str
    samples: int
    top1_agreement: float
    cosine: float
    max_abs_error: float
    noise: float
    """The RMS error of the logits, as a share of how much they differ between pictures."""
    passed: bool
    basis: str
    top1: float | None = None


class File(Record):
    sha256: str
    size: int
    check: Check | None = None
    reference_noise: float | None = None
    """An INT8 file's noise on reference.npz, which later checks on those pictures are held to."""


class Quantization(Record):
    calibration: str
    """The folder, or `built-in`."""
    calibration_sha256: str
    calibration_pictures: int
    held_out_pictures: int
    min_agreement: Annotated[float, Field(gt=0, le=1)]
    int8_layers: tuple[str, ...]
    float_layers: tuple[str, ...]
    """The layers that were put back to hold the budget."""


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    vitexport_version: str
    model: str
    weights: Weights
    input: Input
    preprocessing: Preprocessing
    classes: PositiveInt
    labels: tuple[str, ...] | None = None
    class_ids: tuple[str, ...] | None = None
    """WordNet ids, in the order of the labels."""
    rewrites: dict[str, int] = {}
    quantization: Quantization | None = None
    files: dict[FileName, File] = {}

    @model_validator(mode="after")
    def _parts_agree(self) -> "Manifest":
        if any(names is not None and len(names) != self.classes for names in (self.labels, self.class_ids)):
            raise ValueError(f"the labels do not number {self.classes}")
        if self.input.shape[1:] != (3, *self.preprocessing.size):
            raise ValueError("the input's shape is not the preprocessing's size")
        return self

    @property
    def precisions(self) -> list[Precision]:
        return [precision for precision in PRECISIONS if onnx_name(precision) in self.files]

    @property
    def random_weights(self) -> bool:
        return self.weights.origin == "random"

    @property
    def complete(self) -> bool:
        int8_parts = (self.quantization is not None, "int8" in self.precisions, INT8_CPU in self.files)
        return REFERENCE in self.files and "fp32" in self.precisions and len(set(int8_parts)) == 1
