"""A file means the same to TensorRT 10.3's parser, here the fake's, as to ONNX Runtime, or it is named."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings, strategies as st
from torch.nn import functional

import vitexport
from tests.support.fakes import parsing
from tests.support.graphs import Function, assert_same, normal, parse, run
from tests.support.passes import apply, integers
from vitexport.backends.tensorrt.respelling import respelled
from vitexport.errors import VitexportWarning
from vitexport.graph import files
from vitexport.graph.editing import tidy
from vitexport.graph.passes.tensorrt import avoid_parser_faults
from vitexport.graph.tensorrt_support import not_in_tensorrt, respell_attributes
from vitexport.importers import IMPORTERS

SHAPE = (1, 2, 6, 6)
X = 40 * normal(*SHAPE)
CONSTANTS = {
    "grid": np.tanh(normal(1, 5, 5, 2)),
    "zero": integers(0),
    "one": integers(1),
    "two": integers(2),
    "many": integers(3840),
    "rows": integers(0, 1)[None],
    "plane": normal(1, 6, 6),
    "crops": integers(0, 0, -1, 2, 0, 0, 1, -2),
    "sevenths": np.float32([1, 1, 1.3, 1.3]),
    "channels": np.float32([1, 2, 1, 1]),
    "halves": np.float32([1, 1, 1.5, 1.5]),
    "twice": np.float32([1, 1, 2, 2]),
    "box": np.float32([[0, 0, 5, 5]]),
    "kernel": np.int8(normal(3, 2, 2, 2) * 30),
    "step": np.float32(0.1),
    "steps": np.float32([0.1, 0.2]),
    "nought": np.int8(0),
    "offset": np.int8(3),
    "nine": integers(1, 1, 1, 1, 1, 1, 2, 6, 6),
    "matrix": normal(72, 3).astype(np.float16),
}


def graph(body):
    return parse(f"g (float{list(SHAPE)} input) => (logits) {{ {body} }}", **CONSTANTS)


def in_tensorrt(content):
    """None if the parser refuses it."""
    built, errors = parsing.parse(content, "", "10.3.0")
    return None if errors else run(ir.from_proto(onnx.load_model_from_string(built)), X)


def is_honoured(content, wanted):
    got = in_tensorrt(content)
    return got is not None and got.shape == wanted.shape and np.allclose(got, wanted, 1e-5, 1e-5)


def serialized(model):
    return ir.to_proto(model).SerializeToString()


RESPELLED = [
    'logits = GridSample<mode = "linear">(input, grid)',
    "logits = Trilu(input)",
    "logits = Selu(input)",
    'logits = ScatterND<reduction = "none">(input, rows, plane)',
    "logits = RoiAlign<output_height = 2, output_width = 2>(input, box, zero)",
]
REWRITTEN = [
    "logits = LogSoftmax<axis = 2>(input)",
    "logits = ReduceLogSumExp<keepdims = 0>(input, two)",
    "logits = Pad(input, crops)",
    "logits = Slice(input, zero, one)",
    "logits = Pow(input, two)",
    "k = DequantizeLinear(kernel, step, nought) logits = Conv(input, k)",
]


@pytest.mark.parametrize("body", [*RESPELLED, *REWRITTEN])
def test_what_it_would_misread_or_refuse_is_rewritten(body):
    model = graph(body)
    wanted = run(model, X)
    assert not is_honoured(serialized(model), wanted)
    changed = avoid_parser_faults(model)
    tidy(model)
    assert changed + respell_attributes(model) == 1 + ("Selu" in body)
    assert_same(run(model, X), wanted)
    assert is_honoured(serialized(model), wanted)
    assert (not_in_tensorrt(model), avoid_parser_faults(model), respell_attributes(model)) == ([], 0, 0)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("i = Cast<to = 7>(input) p = Pow(i, two) logits = Cast<to = 1>(p)", "Pow of int64"),
        ("i = Cast<to = 6>(input) p = MatMul(i, i) logits = Cast<to = 1>(p)", "MatMul of int32"),
        ("i = Cast<to = 9>(input) p = ReduceMax(i, two) logits = Cast<to = 1>(p)", "ReduceMax of bool"),
        ("i = Cast<to = 2>(input) t = Transpose(i) logits = Cast<to = 1>(t)", "Cast to uint8"),
        ("at = ArgMax<keepdims = 0>(one) logits = CumSum(input, at)", "CumSum with a computed argument"),
        ("a = Abs(two) logits = ReduceSum(input, a)", "ReduceSum with a computed argument"),
        ("logits = HannWindow(two)", "HannWindow"),
        ("logits = Reshape(input, nine)", "Reshape of more than 8 axes"),
        ('logits = Einsum<equation = "Abcd->Abdc">(input)', "Einsum with capital letters"),
        ('logits = ScatterND<reduction = "add">(input, rows, plane)', "ScatterND with reduction=add"),
        ("logits = MaxPool<kernel_shape = [2, 2], dilations = [1, 2]>(input)", "MaxPool with dilations=1,2"),
        (
            "m, at = MaxPool<kernel_shape = [2, 2]>(input) logits = Cast<to = 1>(at)",
            "MaxPool with a second output",
        ),
        ('logits = Resize<mode = "linear", antialias = 1>(input, , halves)', "Resize with antialias=1"),
        ('logits = Resize<mode = "linear">(input, , sevenths)', "Resize by a scale that gives no whole size"),
        (
            "q = QuantizeLinear(input, step, offset) logits = DequantizeLinear(q, step, offset)",
            "QuantizeLinear with a zero point",
        ),
        ('logits = Resize<mode = "linear">(input, , halves)', None),
        ('logits = GridSample<mode = "nearest">(input, grid)', None),
        ("logits = Trilu<upper = 0>(input)", None),
        ("top, at = TopK(input, two) wide = Unsqueeze(top, zero) logits = Mul(wide, wide)", None),
    ],
)
def test_the_rest_is_named_exactly_when_it_is_not_honoured(body, fault):
    model = graph(body)
    assert next(iter(not_in_tensorrt(model)), "").partition(" (in layer")[0] == (fault or "")
    got = in_tensorrt(serialized(model))
    assert (got is not None and np.allclose(got, run(model, X), atol=1e-4)) == (fault is None)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("logits, at = TopK(input, many)", "TopK of more than 3839"),
        ('logits = Resize<mode = "cubic">(input, , channels)', "Resize with mode=cubic on a leading axis"),
        ("logits = DequantizeLinear(kernel, steps)", "DequantizeLinear by channel with no axis"),
        (
            """yes = Equal(one, one) logits = If(yes) <
                then_branch = a () => (float[1] first) { first = Constant<value = float[1] {1}>() },
                else_branch = b () => (float[2] other) { other = Constant<value = float[2] {1, 2}>() }>""",
            "If whose branches differ in shape",
        ),
    ],
)
def test_the_limits_of_its_layers_are_named(body, fault):
    assert [each.partition(" (in layer")[0] for each in not_in_tensorrt(graph(body))] == [fault]


def test_the_table_has_only_onnxs_own_names_and_defaults():
    known = {each.name for each in onnx.defs.get_all_schemas_with_history() if each.since_version <= 20}
    deprecated = {"Scatter", "Upsample"}
    known &= {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    assert known - set(IMPORTERS) == parsing.NO_IMPORTER | deprecated | {"LogSoftmax", "ReduceLogSumExp"}
    for op_type, importer in IMPORTERS.items():
        formal = onnx.defs.get_schema(op_type, 20).attributes
        for name, changes in importer.spellings.items():
            default = onnx.helper.get_attribute_value(formal[name].default_value)
            ((old, new),) = changes.items()
            assert (new if old is None else old.encode()) == pytest.approx(default)


@settings(max_examples=25)
@given(
    st.lists(st.integers(-2, 2), min_size=4, max_size=4),
    st.sampled_from(["constant", "edge"]),
    st.sampled_from([(2, 3), (-1, 2)]),
)
def test_any_pads(pads, mode, axes):
    body = f'logits = Pad<mode = "{mode}">(input, pads, , axes)'
    constants = {"pads": integers(*pads), "axes": integers(*axes)}
    assert apply(avoid_parser_faults, body, SHAPE, int(min(pads) < 0), **constants)["Pad"] == 1


@settings(max_examples=15)
@given(st.sets(st.integers(0, 3)), st.integers(0, 1))
def test_any_sum_of_exponentials(axes, keep):
    body = f"logits = ReduceLogSumExp<keepdims = {keep}>(input{', axes' * bool(axes)})"
    assert "ReduceLogSumExp" not in apply(avoid_parser_faults, body, SHAPE, 1, axes=integers(*axes))


@pytest.mark.parametrize("bias", ["", ", bias"])
def test_a_gemms_factors_go_into_its_operands(bias):
    body = f"logits = Gemm<alpha = 0.5, beta = 3.0>(input, weight{bias})"
    left = apply(avoid_parser_faults, body, (2, 4), 1, weight=normal(4, 3), bias=normal(3))
    assert left["Mul"] == 1 + bool(bias)


@pytest.mark.parametrize("body", [*RESPELLED, 'logits = GridSample<mode = "cubic">(input, grid)'])
def test_an_earlier_releases_file_is_respelled_without_onnx(body, tmp_path):
    """The Resize has the very same bytes for its mode, and must keep them."""
    model = graph(body.replace("logits", "result") + ' logits = Resize<mode = "linear">(result, , twice)')
    files.save(model, path := tmp_path / "old.onnx")
    wanted, edited = run(model, X), respelled(path)
    assert (is_honoured(path.read_bytes(), wanted), is_honoured(edited, wanted)) == (False, True)
    assert respelled(path, keep_valid=True) == (None if "cubic" in body else edited)
    before, after = (onnx.load_model_from_string(each) for each in (path.read_bytes(), edited))
    before.graph.node[0].CopyFrom(after.graph.node[0])
    assert before == after
    path.write_bytes(edited)
    assert respelled(path) is None


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from([None, "linear", "nearest"]), st.integers(0, 40_000)), max_size=4))
def test_both_ways_of_respelling_agree_whatever_the_lengths(tmp_path_factory, nodes):
    made = [
        onnx.helper.make_node("GridSample", ["x", "g"], [f"y{at}"], "é" * size, mode=mode, align_corners=-1)
        for at, (mode, size) in enumerate(nodes)
    ]
    proto = onnx.helper.make_model(onnx.helper.make_graph(made, "g", [], []))
    (path := tmp_path_factory.getbasetemp() / "any.onnx").write_bytes(proto.SerializeToString())
    changed, edited = respell_attributes(model := ir.from_proto(proto)), respelled(path)
    assert (edited is None) == (changed == 0)
    ours = onnx.load_model_from_string(edited or path.read_bytes())
    assert list(ours.graph.node) == list(ir.to_proto(model).graph.node)


@pytest.mark.parametrize("fixture", ["vit_bundle", "t2t_bundle", "scheduled_bundle", "detector"])
def test_every_file_for_tensorrt_is_honoured(fixture, request):
    for path in request.getfixturevalue(fixture).path.glob("*.onnx"):
        if "cpu" not in path.name:
            assert (not_in_tensorrt(files.load(path)), respelled(path)) == ([], None)
            assert parsing.parse(path.read_bytes(), path, "10.3.0")[1] == []


def test_cubic_sampling_has_no_name_in_opset_20_so_the_files_are_in_19(tmp_path, fake_gpu):
    def forward(_, x):
        grid = x[:, :2, :4, :4].permute(0, 2, 3, 1).tanh()
        return functional.grid_sample(x, grid, "bicubic", align_corners=False).flatten(1)

    with pytest.warns(VitexportWarning, match="in opset 19: .* GridSample with mode=cubic"):
        bundle = vitexport.export(
            Function(forward), size=16, task="embed", preprocessing="imagenet", output=tmp_path
        )
    assert (bundle.manifest.opset, respelled(bundle.file("fp32.onnx"))) == (19, None)
    assert vitexport.build_engine(bundle, precision="fp32", retry=False).verified
