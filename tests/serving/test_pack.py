"""No server runs here. Triton's configuration is read with its own schema, and nvinfer's as an INI file."""

import configparser
import json
import random
import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format

import vitexport
from tests.support.folders import snapshot
from tests.support.graphs import assert_same
from tests.support.pictures import blobs
from vitexport import InputError
from vitexport.bundle.records import Input
from vitexport.graph import files
from vitexport.serving import triton
from vitexport.serving.contents import Model

RANGED = Path(__file__).parents[1] / "gpu/bundle"


@pytest.fixture(scope="module")
def parse():
    # By its path, since its package would import gRPC.
    schema = runpy.run_path(Path(find_spec("tritonclient").origin).parent / "grpc/model_config_pb2.py")
    return lambda text: text_format.Parse(text, schema["ModelConfig"]())


def nvinfer(pack):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(pack.config.read_text())
    return parser["property"]


def rewritten(bundle, **fields):
    (bundle.path / "bundle.json").write_text(bundle.manifest.model_copy(update=fields).model_dump_json())
    return bundle.path


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_tritons_model_is_the_bundles_and_is_as_described(precision, vit_bundle, cli, parse, tmp_path):
    assert (
        cli("pack", vit_bundle.path, "--for", "triton", "--precision", precision, "--name", "vit").code == 0
    )
    config = parse((tmp_path / "triton/vit/config.pbtxt").read_text())
    session = onnxruntime.InferenceSession(tmp_path / "triton/vit/1/model.onnx")
    assert (config.name, config.platform, config.max_batch_size) == ("vit", "onnxruntime_onnx", 0)
    ends = zip((*config.input, *config.output), (*session.get_inputs(), *session.get_outputs()), strict=True)
    assert all((told.name, told.dims) == (real.name, real.shape) for told, real in ends)
    assert ("KIND_CPU" in str(config)) == (precision == "int8")
    sample = vit_bundle.references()[0][:1]
    assert_same(
        session.run(None, {"input": sample})[0], vitexport.load(vit_bundle, precision=precision).run(sample)
    )
    recipe = json.loads(config.parameters["vitexport.preprocessing"].string_value)
    assert recipe == vit_bundle.manifest.preprocessing.model_dump(mode="json")


def test_a_range_of_bytes_with_an_engine(standin_gpu, parse, tmp_path):
    engine = vitexport.build_engine(shutil.copytree(RANGED, tmp_path / "a b [c] 模型"))
    pack = vitexport.pack(engine.bundle, "triton", output=tmp_path / "repository")
    config = parse(pack.config.read_text())
    assert (config.name, config.platform, config.max_batch_size) == (pack.path.name, "tensorrt_plan", 4)
    assert (config.input[0].dims, config.output[0].dims) == ([48, 48, 3], [10])
    assert config.HasField("dynamic_batching") and "TYPE_UINT8" in str(config.input[0])
    assert (pack.path / "1/model.plan").read_bytes() == engine.path.read_bytes()
    assert (pack.path / config.output[0].label_filename).read_text().splitlines()[3] == "cat"


@pytest.mark.parametrize(("largest", "side"), [(None, 2), (8, -1)])
def test_batches_that_do_not_start_at_one_are_not_tritons(largest, side, vit_bundle, parse):
    manifest = vit_bundle.manifest.model_copy(
        update={"input": Input(shape=(2, 3, 64, 64), max_batch=largest)}
    )
    config = parse(
        triton.contents(Model(manifest, "fp32", [Path()], None), "a", "auto").files["config.pbtxt"]
    )
    assert (config.max_batch_size, config.output[0].dims, config.output[0].label_filename) == (
        0,
        [side, 10],
        "",
    )


@pytest.mark.parametrize("seed", range(20))
def test_any_text_stays_text(seed, parse):
    text = "".join(random.Random(seed).choices("a\"'\\\n\0#{}7é模", k=12))
    assert parse(f"name: {triton._quoted(text)}").name == text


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
    pack, recipe = vitexport.pack(bundle, "deepstream", output=tmp_path), bundle.manifest.preprocessing
    settings, ours = nvinfer(pack), vitexport.load(bundle).preprocess(blobs(0)).transpose(1, 2, 0)
    pixels = np.round(255 * (ours * recipe.std + recipe.mean))
    theirs = float(settings["net-scale-factor"]) * (pixels - np.array(settings["offsets"].split(";"), float))
    assert np.abs(theirs / ours - 1).max() == pytest.approx(error, abs=1e-3)
    assert any("off by up to 1.3%" in each for each in pack.caveats) == bool(error)
    assert (pack.path / settings["onnx-file"]).is_file() and "nothing checks" in pack.caveats[-1]
    # The short side is scaled to 71, of which 64 are kept.
    assert "473:53:974:974" in pack.config.read_text()


def test_deepstream_gets_the_verified_engine_and_no_way_to_replace_it(bundle, standin_gpu, tmp_path):
    vitexport.build_engine(bundle, precision="int8")
    settings = nvinfer(vitexport.pack(bundle, "deepstream", output=tmp_path / "d"))
    assert (settings["model-engine-file"], settings["network-mode"]) == ("int8.engine", "1")
    assert "onnx-file" not in settings


def test_labels_keep_their_places(bundle, tmp_path):
    path = rewritten(bundle, labels=("a;b", "two\nlines", "", "模型", *"efghij"))
    for target, separator, first in (("triton", "\n", "a;b"), ("deepstream", ";", "a,b")):
        text = (vitexport.pack(path, target, output=tmp_path / target).path / "labels.txt").read_text("utf-8")
        assert text.strip().split(separator) == [first, "two lines", "2", "模型", *"efghij"]


def test_an_earlier_pack_is_replaced_unless_it_was_edited(vit_bundle, tmp_path):
    vitexport.pack(vit_bundle, "deepstream", output=tmp_path)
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
