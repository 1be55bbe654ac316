"""The fake's parser: it refuses what NVIDIA's does, and turns what that misreads into what it would build.

It follows onnx/onnx-tensorrt at 10.3, and on purpose shares nothing with `vitexport.importers`. It also
plays the two INT8 faults that were measured on later releases.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

NO_IMPORTER = set(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow CenterCropPad
    Col2Im Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear HammingWindow HannWindow
    ImageDecoder MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss
    Optional OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch STFT SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer
    Unique""".split()  # noqa: SIM905
)
INTEGERS = (TensorProto.INT32, TensorProto.INT64)
TRANSFORMS = ("align_corners", "tf_half_pixel_for_nn", "pytorch_half_pixel", "half_pixel", "asymmetric")
BETWEEN_LAYERS = ("Add", "Cast", "Mul", "Reshape", "Transpose")


def parse(content, path, version):
    """The model that the engine computes, and the parser's errors."""
    model = onnx.load_model_from_string(content)
    onnx.load_external_data_for_model(model, str(Path(path).parent))
    graph, release = Graph(model), tuple(map(int, version.split(".")[:2]))
    if release[0] == 1:  # TensorRT-RTX 1.7 hides these faults. It knows both names of each mode.
        for node in graph.nodes("GridSample"):
            graph.sample(node, text(node, "mode", "linear").removeprefix("bi"))
        return model.SerializeToString(), []
    errors = [f"{node.name}: {fault}" for node in model.graph.node if (fault := refusal(graph, node))]
    if not errors:
        misread(graph)
        if release >= (10, 16):
            for gelu in gelus_from_int8_to_float(graph):
                graph.scale(gelu, np.nan)
        if release >= (11, 0):
            for attention in attentions_into_int8(graph):
                graph.scale(attention, -3)
    return model.SerializeToString(), errors


def attribute(node, name, default=None):
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def text(node, name, default):
    return attribute(node, name, default.encode()).decode()


def put(node, name, value):
    kept = [each for each in node.attribute if each.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


class Graph:
    def __init__(self, model):
        self.proto = proto = model.graph
        self.opset = next(each.version for each in model.opset_import if not each.domain)
        self.weights = {each.name: each for each in proto.initializer}
        described = {
            each.name: each.type.tensor_type for each in (*proto.input, *proto.value_info, *proto.output)
        }
        self.types = {name: each.elem_type for name, each in described.items()}
        self.types |= {name: each.data_type for name, each in self.weights.items()}
        self.shapes = {name: [side.dim_value for side in each.shape.dim] for name, each in described.items()}
        self.makers = {name: node for node in proto.node for name in node.output}

    def nodes(self, *op_types):
        return [node for node in self.proto.node if node.op_type in op_types]

    def weight(self, node, slot):
        name = node.input[slot] if slot < len(node.input) else ""
        return numpy_helper.to_array(self.weights[name]) if name in self.weights else None

    def is_tensor(self, node, slot):
        return slot < len(node.input) and node.input[slot] not in ("", *self.weights)

    def add_weight(self, values):
        name = f"fake_{len(self.proto.initializer)}"
        self.proto.initializer.append(numpy_helper.from_array(values, name))
        return name

    def sample(self, node, mode):
        put(node, "mode", mode if self.opset >= 20 or mode == "nearest" else f"bi{mode}")

    def then(self, node, op_type, *more):
        """Another operator on its result. ONNX Runtime sorts the nodes itself."""
        result, node.output[0] = node.output[0], f"fake_before_{len(self.proto.node)}"
        self.proto.node.append(helper.make_node(op_type, [node.output[0], *more], [result]))

    def scale(self, node, factor):
        dtype = helper.tensor_dtype_to_np_dtype(self.types[node.output[0]])
        self.then(node, "Mul", self.add_weight(np.array(factor, dtype)))

    def source(self, name):
        """The node that makes it, past what lies between two layers."""
        node = self.makers.get(name)
        while node is not None and node.op_type in BETWEEN_LAYERS:
            tensors = [each for each in node.input[: 1 + (node.op_type != "Reshape")] if each in self.makers]
            if len(tensors) != 1:
                break
            node = self.makers[tensors[0]]
        return node

    def is_int8(self, node):
        weights = self.makers.get(node.input[1]) if node is not None and node.op_type == "MatMul" else None
        return weights is not None and self.types.get(weights.input[0]) == TensorProto.INT8


def refusal(graph, node):
    kind, types = node.op_type, [graph.types.get(name) for name in node.input if name]
    first = types[0] if types else None
    if node.domain or kind in NO_IMPORTER:
        return f"No importer registered for op: {kind}"
    if any(len(graph.shapes.get(name, ())) > 8 for name in node.output):
        return "more than 8 dimensions"
    if first == TensorProto.UINT8 and kind not in ("Cast", "Shape"):
        return "invalid input type UINT8"
    if (first in INTEGERS and kind in ("MatMul", "Gemm", "PRelu")) or (first, kind) == (INTEGERS[0], "Relu"):
        return "invalid integer input"
    if kind.startswith("Reduce") and (first == TensorProto.BOOL or graph.is_tensor(node, 1)):
        return "BOOL input, or axes that are no initializer"
    match kind:
        case "Pow" if set(types) & set(INTEGERS) or len(set(types) - {None}) > 1:
            return "POW of integers, or of two types"
        case "ScatterND" if attribute(node, "reduction") is not None:
            return "Attribute reduction is not supported."
        case "Pad" if (pads := graph.weight(node, 1)) is not None and pads.min() < 0:
            return "Failed to convert padding!"
        case "Slice" if len(node.input) < 4 and len(graph.weight(node, 1)) != len(
            graph.shapes[node.input[0]]
        ):
            return "The shape of input starts misaligns with the shape of input axes."
        case "Conv" if graph.is_tensor(node, 1) and attribute(node, "kernel_shape") is None:
            return "The input tensor shape misaligns with the input kernel shape."
        case "Gemm" if (
            first == TensorProto.FLOAT16 and attribute(node, "alpha", 1) * attribute(node, "beta", 1) != 1
        ):
            return "an FP32 factor on an FP16 product"
        case "MaxPool" | "AveragePool" if len(node.output) > 1 or set(attribute(node, "dilations", [1])) != {
            1
        }:
            return "indices, or dilations other than 1"
        case "Resize" if attribute(node, "antialias") or (
            text(node, "coordinate_transformation_mode", "half_pixel") not in TRANSFORMS
        ):
            return "antialiasing, or an unsupported transformation"
        case "Squeeze" | "Unsqueeze" | "CumSum" if graph.is_tensor(node, 1):
            return "axes must be an initializer"
        case "Einsum" if any(map(str.isupper, text(node, "equation", ""))):
            return "Invalid character(s) in Einsum equation"
        case "QuantizeLinear" | "DequantizeLinear":
            scale, zero = graph.weight(node, 1), graph.weight(node, 2)
            if scale.min() <= 0 or (zero is not None and (zero.any() or zero.size != scale.size)):
                return "scales must be positive, with as many zero points, all zero"
    return None


def misread(graph):
    for node in graph.nodes("GridSample"):
        known = {"bilinear": "linear", "bicubic": "cubic"}
        graph.sample(node, known.get(text(node, "mode", "bilinear"), "nearest"))
    for node in graph.nodes("Trilu"):
        put(node, "upper", attribute(node, "upper", 0))
    for node in graph.nodes("RoiAlign"):
        put(node, "sampling_ratio", attribute(node, "sampling_ratio", 1))
    for node in graph.nodes("Selu"):
        put(node, "alpha", attribute(node, "alpha", 1.6732))
        put(node, "gamma", attribute(node, "gamma", 1.0507))
    for node in graph.nodes("DequantizeLinear"):
        put(node, "axis", attribute(node, "axis", 0))
    for node in graph.nodes("ReduceLogSumExp"):
        del node.input[1:]
    for node in graph.nodes("LogSoftmax"):
        node.op_type = "Softmax"
        graph.then(node, "Log")
    for node in graph.nodes("Resize"):  # Its layer has only the ratio of the sizes.
        scales, sizes = graph.weight(node, 2), graph.shapes.get(node.output[0], [0])
        if scales is not None and scales.size and all(sizes):
            node.input[2:] = ["", graph.add_weight(np.array(sizes, np.int64))]


def gelus_from_int8_to_float(graph):
    into_int8 = [graph.source(node.input[0]) for node in graph.nodes("QuantizeLinear")]
    return [
        gelu
        for gelu in graph.nodes("Gelu")
        if graph.is_int8(graph.source(gelu.input[0])) and not any(gelu is each for each in into_int8)
    ]


def attentions_into_int8(graph):
    products = (graph.source(node.input[0]) for node in graph.nodes("QuantizeLinear"))
    return [
        product
        for product in products
        if product is not None and product.op_type == "MatMul"
        if getattr(graph.source(product.input[0]), "op_type", None) == "Softmax"
    ]
