"""No server runs here. Triton's configuration is read with its own schema, and nvinfer's as an INI file."""

import configparser
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import vitexport
from tests.support.drawing import blobs
from tests.support.folders import snapshot
from tests.support.graphs import assert_same
from tests.support.triton import parse_config
from vitexport import InputError
from vitexport.errors import VitexportWarning
from vitexport.graph import files
from vitexport.serving import triton
from vitexport.serving.contents import Model

RANGED = Path(__file__).parents[1] / "gpu/bundle"


def nvinfer(pack, config="config_infer.txt"):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string((pack.path / config).read_text())
    return parser["property"]


def graphs(config):
    assert config.optimization.cuda.graphs
    return [(each.batch_size, each.input["input"].dim) for each in config.optimization.cuda.graph_spec]


def engine_that_nvinfer_saves(settings):
    """As its model builder names it. With no calibration table, it turns the INT8 mode into FP16."""
    mode = {"0": "fp32", "1": "fp16", "2": "fp16"}[settings.get("network-mode", "0")]
    return f"{settings['onnx-file']}_b{settings['batch-size']}_gpu{settings.get('gpu-id', '0')}_{mode}.engine"


def with_batches(bundle, smallest, largest):
    """Its manifest, as if it had been exported for those."""
    graph, batches = bundle.manifest.graph, range(smallest, (largest or smallest) + 1)
    inputs, outputs = (
        tuple(each.of_a_sample().in_batches(batches) for each in side)
        for side in (graph.inputs, graph.outputs)
    )
    graph = graph.model_copy(update={"inputs": inputs, "outputs": outputs})
    return bundle.manifest.model_copy(update={"graphs": (graph,)})


def rewritten(bundle, **fields):
    (bundle.path / "bundle.json").write_text(bundle.manifest.model_copy(update=fields).model_dump_json())
    return bundle.path


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_tritons_model_is_the_bundles_and_is_as_described(precision, vit_bundle, cli, tmp_path):
    assert (
        cli("pack", vit_bundle.path, "--for", "triton", "--precision", precision, "--name", "vit").code == 0
    )
    config = parse_config((tmp_path / "triton/vit/config.pbtxt").read_text())
    session = onnxruntime.InferenceSession(tmp_path / "triton/vit/1/model.onnx")
    assert (config.name, config.platform, config.max_batch_size) == ("vit", "onnxruntime_onnx", 0)
    ends = zip((*config.input, *config.output), (*session.get_inputs(), *session.get_outputs()), strict=True)
    assert all((told.name, told.dims) == (real.name, real.shape) for told, real in ends)
    assert ("KIND_CPU" in str(config)) == (precision == "int8")
    assert not config.HasField("optimization")
    sample = vit_bundle.references()[0][:1]
    assert_same(
        session.run(None, {"input": sample})[0], vitexport.load(vit_bundle, precision=precision).run(sample)
    )
    preprocessing = json.loads(config.parameters["vitexport.preprocessing"].string_value)
    assert preprocessing == vit_bundle.manifest.preprocessing.model_dump(mode="json")


def test_a_range_of_bytes_with_an_engine(fake_gpu, tmp_path):
    engine = vitexport.build_engine(shutil.copytree(RANGED, tmp_path / "a b [c] 模型"))
    pack = vitexport.pack(engine.bundle, "triton", output=tmp_path / "repository")
    config = parse_config(pack.config.read_text())
    assert (config.name, config.platform, config.max_batch_size) == (pack.path.name, "tensorrt_plan", 4)
    assert (config.input[0].dims, config.output[0].dims) == ([48, 48, 3], [10])
    assert config.HasField("dynamic_batching") and "TYPE_UINT8" in str(config.input[0])
    assert (pack.path / "1/model.plan").read_bytes() == engine.path.read_bytes()
    assert (pack.path / config.output[0].label_filename).read_text().splitlines()[3] == "cat"
    assert graphs(config) == [(size, [48, 48, 3]) for size in (1, 2, 3, 4)]


def test_an_engine_for_one_image_is_a_batch_of_one_so_that_its_graph_is_launched(bundle, fake_gpu, tmp_path):
    vitexport.build_engine(bundle)
    config = parse_config(vitexport.pack(bundle, "triton", output=tmp_path / "r").config.read_text())
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (1, [3, 64, 64], [10])
    assert graphs(config) == [(1, [3, 64, 64])] and not config.HasField("dynamic_batching")


@pytest.mark.parametrize(
    ("smallest", "largest", "sizes"), [(1, 64, [*range(1, 17), 64]), (2, 8, []), (4, None, [])]
)
def test_which_batches_get_graphs(smallest, largest, sizes, vit_bundle):
    manifest = with_batches(vit_bundle, smallest, largest)
    packed = triton.contents(
        Model(manifest, manifest.graph, "fp16", [Path()], SimpleNamespace(maker="")), "a", "tensorrt"
    )
    assert [size for size, _ in graphs(parse_config(packed.files["config.pbtxt"]))] == sizes
    assert ("launches no CUDA graphs" in packed.caveats[-1]) == (not sizes)


@pytest.mark.parametrize(("largest", "side"), [(None, 2), (8, -1)])
def test_batches_that_do_not_start_at_one_are_not_tritons(largest, side, vit_bundle):
    manifest = with_batches(vit_bundle, 2, largest)
    config = parse_config(
        triton.contents(Model(manifest, manifest.graph, "fp32", [Path()], None), "a", "auto").files[
            "config.pbtxt"
        ]
    )
    assert (config.max_batch_size, config.output[0].dims, config.output[0].label_filename) == (
        0,
        [side, 10],
        "",
    )


@pytest.mark.parametrize("seed", range(20))
def test_any_text_stays_text(seed):
    text = "".join(random.Random(seed).choices("a\"'\\\n\0#{}7é模", k=12))
    assert parse_config(f"name: {triton._quoted(text)}").name == text


def test_external_weights_go_along(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "EXTERNAL_ABOVE_BYTES", 1000)
    bundle = vitexport.export("tiny_vit", output=tmp_path / "b", random_weights=True)
    pack, (inputs, wanted) = vitexport.pack(bundle, "triton", output=tmp_path / "r"), bundle.references()
    shutil.rmtree(bundle)
    assert (pack.path / "1/fp32.onnx.data").is_file()
    assert_same(
        onnxruntime.InferenceSession(pack.path / "1/model.onnx").run(None, {"input": inputs[:1]})[0],
        wanted[:1],
    )


@pytest.mark.parametrize(("fixture", "error"), [("vit_bundle", 0), ("t2t_bundle", 0.013)])
def test_nvinfers_formula_gives_our_input_within_the_stated_error(fixture, error, request, tmp_path):
    bundle = request.getfixturevalue(fixture)
    pack, preprocessing = vitexport.pack(bundle, "deepstream", output=tmp_path), bundle.manifest.preprocessing
    settings, ours = nvinfer(pack), vitexport.load(bundle).preprocess(blobs(0)).transpose(1, 2, 0)
    pixels = np.round(255 * (ours * preprocessing.std + preprocessing.mean))
    theirs = float(settings["net-scale-factor"]) * (pixels - np.array(settings["offsets"].split(";"), float))
    assert np.abs(theirs / ours - 1).max() == pytest.approx(error, abs=1e-3)
    assert any("off by up to 1.3%" in each for each in pack.caveats) == bool(error)
    assert (pack.path / settings["onnx-file"]).is_file() and "check_pack" in pack.caveats[-1]
    # The short side is scaled to 71, of which 64 are kept.
    assert "473:53:974:974" in pack.config.read_text()


def test_deepstream_gets_the_verified_engine_and_no_way_to_replace_it(bundle, fake_gpu, tmp_path):
    vitexport.build_engine(bundle, precision="int8")
    settings = nvinfer(vitexport.pack(bundle, "deepstream", output=tmp_path / "d"))
    assert (settings["model-engine-file"], settings["network-mode"]) == ("int8.engine", "1")
    assert "onnx-file" not in settings


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_nvinfer_finds_the_engine_that_it_built_and_gets_no_mode_against_the_types(
    precision, bundle, tmp_path
):
    path = rewritten(bundle, graphs=with_batches(bundle, 1, 3).graphs)
    pack = vitexport.pack(path, "deepstream", output=tmp_path / "d", precision=precision)
    configs = {each.name: nvinfer(pack, each.name) for each in pack.path.glob("config_infer*")}
    wanted = {"config_infer.txt": ("1", "0")}
    if precision != "fp32":
        wanted["config_infer_before_9.txt"] = (None, "2")
        assert any("use config_infer_before_9.txt" in each for each in pack.caveats)
    assert {name: (it.get("strongly-typed"), it["network-mode"]) for name, it in configs.items()} == wanted
    for settings in configs.values():
        assert (settings["onnx-file"], settings["batch-size"]) == (f"{precision}.onnx", "3")
        assert settings["model-engine-file"] == engine_that_nvinfer_saves(settings)


def test_a_new_pack_drops_the_engine_that_nvinfer_built_from_the_last(vit_bundle, tmp_path):
    pack = vitexport.pack(vit_bundle, "deepstream", output=tmp_path)
    built = pack.path / engine_that_nvinfer_saves(nvinfer(pack))
    built.write_bytes(b"from the earlier weights")
    vitexport.pack(vit_bundle, "deepstream", output=tmp_path)
    assert not built.exists()
    for folder, name in ((pack.path, "mine.engine"), (tmp_path / "other", built.name)):
        folder.mkdir(exist_ok=True)
        (folder / name).touch()
        with pytest.raises(InputError, match="is not part of a pack"):
            vitexport.pack(vit_bundle, "deepstream", output=tmp_path, name=folder.name)


def test_deepstream_gets_fp32_only_when_asked_or_with_a_warning(bundle, fake_gpu, tmp_path):
    def packed(target):
        return vitexport.pack(bundle, target, output=tmp_path / target).source

    assert (packed("deepstream"), packed("triton")) == ("fp16.onnx", "fp32.onnx")
    vitexport.build_engine(bundle, precision="fp32")
    with pytest.warns(VitexportWarning, match="no FP16 or INT8 engine.*precision='fp16'"):
        assert packed("deepstream") == "engines/fp32.engine"
    for precision in ("int8", "fp16"):
        vitexport.build_engine(bundle, precision=precision)
        assert packed("deepstream") == f"engines/{precision}.engine"
    assert packed("triton") == "engines/fp32.engine"


@pytest.mark.parametrize(("target", "built"), [("deepstream", False), ("deepstream", True), ("triton", True)])
def test_fp16_scales_never_reach_tensorrt(target, built, bundle, fake_gpu, cli, tmp_path):
    if built:
        vitexport.build_engine(bundle, precision="int8")
    path = rewritten(
        bundle, quantization=bundle.manifest.quantization.model_copy(update={"scale_type": "fp16"})
    )
    outcome = cli("pack", path, "--for", target, "--precision", "int8")
    assert (outcome.code, (tmp_path / target).exists()) == (2, False)
    assert f"Run vitexport trt {path} --int8 where vitexport[export] is installed." in outcome.err
    # The CPU's file never had them.
    on_cpu = vitexport.pack(path, "triton", output=tmp_path / "r", precision="int8", backend="cpu")
    assert on_cpu.source == "int8-cpu.onnx"


def test_labels_keep_their_places(bundle, tmp_path):
    path = rewritten(bundle, labels=("a;b", "two\nlines", "", "模型", *"efghij"))
    for target, separator, first in (("triton", "\n", "a;b"), ("deepstream", ";", "a,b")):
        text = (vitexport.pack(path, target, output=tmp_path / target).path / "labels.txt").read_text("utf-8")
        assert text.strip().split(separator) == [first, "two lines", "2", "模型", *"efghij"]


def test_an_earlier_pack_is_replaced_unless_it_was_edited(vit_bundle, tmp_path):
    vitexport.pack(vit_bundle, "deepstream", output=tmp_path, precision="fp32")
    pack = vitexport.pack(vit_bundle, "deepstream", output=tmp_path, precision="fp16")
    assert [each.name for each in tmp_path.glob("**/*.onnx")] == ["fp16.onnx"]
    with pytest.raises(InputError, match="for another server"):
        vitexport.pack(vit_bundle, "triton", output=tmp_path)
    with pytest.raises(InputError, match="in the way"):
        vitexport.pack(vit_bundle, "triton", output=pack.config)
    pack.config.write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="would be lost"):
        vitexport.pack(vit_bundle, "deepstream", output=tmp_path)
    for inside in (vit_bundle.path.parent, vit_bundle.path):
        with pytest.raises(InputError, match="is the bundle, or inside it"):
            vitexport.pack(vit_bundle, "triton", output=inside)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "options",
    [
        ("deepstream",),
        ("triton", "--name", "../x"),
        ("triton", "--backend", "tensorrt"),
        ("triton", "--backend", "openvino"),
    ],
)
def test_what_cannot_be_packed(options, cli, tmp_path):
    assert (cli("pack", RANGED, "--for", *options).code, list(tmp_path.iterdir())) == (2, [])
