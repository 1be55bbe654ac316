"""What TensorRT 10.3's ONNX parser honours of each operator.

It is read from onnxOpImporters.cpp and onnxOpCheckers.cpp in onnx/onnx-tensorrt, and holds for 10.1 to 10.10.
NVIDIA's table of operators omits what the parser takes and then builds as something else.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

Value = str | int | float
Spellings = Mapping[str, Mapping[Value | None, Value | None]]
"""By attribute, each value with what to write in its place. None is an attribute that is left out."""

# Types have ONNX's names. The parser computes DOUBLE in FLOAT.
FLOATS = frozenset({"FLOAT", "FLOAT16", "DOUBLE"})
NUMBERS = FLOATS | {"INT32", "INT64"}
PLAIN = NUMBERS | {"BOOL"}
_COORDINATE_MODES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_QUANTIZED = frozenset({"INT8", "FLOAT8E4M3FN"})


@dataclass(frozen=True)
class Importer:
    types: frozenset[str]
    operands: tuple[int, ...] = (0,)
    """The inputs that must have one of `types`."""
    gives: frozenset[str] = PLAIN
    constants: tuple[int, ...] = ()
    """The inputs that must be known when the engine is built."""
    has_further_outputs: bool = True
    attributes: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    """Those of which it honours only these values."""
    spellings: Spellings = field(default_factory=dict)
    """Both forms mean the same in ONNX, and it understands only the second."""
    old_names: Spellings = field(default_factory=dict)
    """It knows only these, which are no longer valid in opset 20."""


def respell(spellings: Spellings, stated: Mapping[str, object]) -> dict[str, Value | None]:
    """The attributes of a node that have to change."""
    return {
        name: new
        for name, changes in spellings.items()
        for old, new in changes.items()
        if stated.get(name) == old
    }


def _each(names: str, importer: Importer) -> dict[str, Importer]:
    return dict.fromkeys(names.split(), importer)


# Two that it takes are missing on purpose. LogSoftmax becomes the logarithm of a Softmax, which underflows.
# ReduceLogSumExp overflows, and is taken over every axis, since the input that names them is dropped.
IMPORTERS: Mapping[str, Importer] = {
    **_each(
        """Acos Acosh Asin Asinh Atan Atanh Ceil Celu Conv ConvTranspose Cos Cosh DeformConv Einsum Elu Erf
        Exp Floor Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization HardSigmoid HardSwish
        Hardmax InstanceNormalization IsNaN LRN LeakyRelu Log MatMul MeanVarianceNormalization Mish
        NonMaxSuppression PRelu RandomNormal RandomNormalLike RandomUniform RandomUniformLike Reciprocal Relu
        Round Shrink Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh ThresholdedRelu""",
        Importer(FLOATS),
    ),
    **_each(
        """Abs Add ArgMax ArgMin Clip DepthToSpace Div Greater GreaterOrEqual Less LessOrEqual Max Mean Min
        Mod Mul Neg OneHot Range Sign SpaceToDepth Sub Sum TopK""",
        Importer(NUMBERS),
    ),
    **_each(
        """And Concat Constant ConstantOfShape Equal Expand EyeLike Flatten Gather GatherElements GatherND
        Identity If Loop NonZero Not Or Reshape ReverseSequence Scan ScatterElements Size Slice Split Tile
        Transpose Xor""",
        Importer(PLAIN),
    ),
    **_each("Cast CastLike Shape", Importer(PLAIN | {"UINT8"})),
    **_each("ReduceL2 ReduceLogSum", Importer(FLOATS, constants=(1,))),
    **_each(
        "CumSum ReduceL1 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare",
        Importer(NUMBERS, constants=(1,)),
    ),
    **_each("Squeeze Unsqueeze", Importer(PLAIN, constants=(1,))),
    **_each(
        "AveragePool MaxPool", Importer(FLOATS, has_further_outputs=False, attributes={"dilations": (1,)})
    ),
    **_each("GRU LSTM RNN", Importer(FLOATS, attributes={"layout": (0,), "input_forget": (0,)})),
    "BatchNormalization": Importer(FLOATS, attributes={"training_mode": (0,)}),
    "DequantizeLinear": Importer(_QUANTIZED),
    "Dropout": Importer(FLOATS, constants=(2,)),
    # Any other factor becomes an FP32 constant, which a strongly typed FP16 product cannot take.
    "Gemm": Importer(FLOATS, attributes={"alpha": (1.0,), "beta": (1.0,)}),
    # A mode that it does not know becomes nearest-neighbour, without a word.
    "GridSample": Importer(
        FLOATS, spellings={"mode": {"linear": None}}, old_names={"mode": {"cubic": "bicubic"}}
    ),
    "IsInf": Importer(FLOATS, attributes={"detect_negative": (1,), "detect_positive": (1,)}),
    "LayerNormalization": Importer(FLOATS, has_further_outputs=False),
    "LpNormalization": Importer(FLOATS, attributes={"p": (1, 2)}),
    "LpPool": Importer(FLOATS, attributes={"p": (1, 2), "dilations": (1,)}),
    "Pad": Importer(NUMBERS, constants=(3,)),
    "Pow": Importer(FLOATS, operands=(0, 1)),
    "QuantizeLinear": Importer(FLOATS, gives=_QUANTIZED, attributes={"saturate": (1,)}),
    "Resize": Importer(
        FLOATS,
        attributes={
            "antialias": (0,),
            "keep_aspect_ratio_policy": ("stretch",),
            "coordinate_transformation_mode": _COORDINATE_MODES,
        },
    ),
    "RoiAlign": Importer(FLOATS, spellings={"sampling_ratio": {None: 0}}),
    # Before 10.9 it refuses the attribute, whatever that says.
    "ScatterND": Importer(
        NUMBERS, attributes={"reduction": ("none",)}, spellings={"reduction": {"none": None}}
    ),
    "Selu": Importer(FLOATS, spellings={"alpha": {None: 1.67326319}, "gamma": {None: 1.05070102}}),
    "Trilu": Importer(PLAIN, spellings={"upper": {None: 1}}),
    "Where": Importer(PLAIN, operands=(1, 2)),
}
