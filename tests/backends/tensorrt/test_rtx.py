"""Real builds with TensorRT-RTX, which needs no GPU."""

import json
import shutil

import onnx_ir as ir
import pytest

import vitexport
from tests.support import tiny
from tests.support.graphs import assert_same
from tests.support.plans import assert_sound_plan
from vitexport.backends.gpu import Gpu, find_gpu
from vitexport.backends.runner import RunSpec
from vitexport.backends.tensorrt.build import BuildError, build
from vitexport.backends.tensorrt.library import load_library
from vitexport.backends.tensorrt.plan import Layers
from vitexport.backends.tensorrt.settings import Settings
from vitexport.bundle.reading import open_bundle, sha256
from vitexport.bundle.variants import Variant
from vitexport.precision.int8.sites import multiply_adds
from vitexport.targets import RTX
from vitexport.verify.checks import open_rounding

rtx = pytest.importorskip("tensorrt_rtx")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("fixture", ["t2t_bundle", "vit_bundle"])
def test_engines_build(fixture, precision, request, cli, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(fixture).path, tmp_path / "exports" / "a b [c] 模型")
    outcome = cli("trt", f"--{precision}")
    assert outcome.code == 0, outcome.err
    manifest = json.loads((folder / "engines" / f"{precision}.json").read_text())
    assert manifest["verified"] == (find_gpu() is not None) == ("not verified" not in outcome.out)
    assert manifest["source_sha256"] == sha256(folder / f"{precision}.onnx")
    assert manifest["sha256"] == sha256(folder / "engines" / f"{precision}.engine")
    assert manifest["random_weights"] == (fixture == "t2t_bundle") == ("random weights" in outcome.err)
    assert (folder / "engines" / f"{precision}.engine").stat().st_size > 100_000
    layers = Layers(**manifest["layers"])
    assert_sound_plan(request.getfixturevalue(fixture).manifest.model, precision, layers)
    assert f"Plan: {layers.kernels} kernels." in outcome.out
    assert "DEBUG: Layers:" in (folder / "engines" / f"{precision}.log").read_text()


def test_fp16_scales_are_rewritten_and_keep_their_integers(old_bundle, cli):
    def answers():
        bundle = open_bundle(old_bundle)
        with open_rounding(bundle, RunSpec(Variant("int8"))) as runner:
            return runner.run(bundle.references()[0])["logits"]

    before = answers()
    outcome = cli("trt", old_bundle, "--int8")
    assert (outcome.code, "rewritten with FP32 scales" in outcome.err) == (0, True)
    layers = Layers(**json.loads((old_bundle / "engines/int8.json").read_text())["layers"])
    assert {each.gives for each in layers.product_types if each.takes == "int8"} == {"fp32"}
    assert_same(answers(), before, 1e-2)
    assert "is rewritten" not in cli("trt", old_bundle, "--int8").err
    assert cli("check", old_bundle).code == 0


def test_a_plan_with_unscaled_sums_in_fp16_is_refused(old_bundle, cli):
    manifest = json.loads((old_bundle / "bundle.json").read_text())
    manifest["quantization"]["scale_type"] = "fp32"  # Untrue, so that the file reaches the compiler as it is.
    (old_bundle / "bundle.json").write_text(json.dumps(manifest))
    outcome = cli("trt", old_bundle, "--int8", "--no-retry")
    assert (outcome.code, "unscaled sums of 4 INT8 products in FP16" in outcome.err) == (1, True)
    assert [path.name for path in (old_bundle / "engines").iterdir()] == ["int8.failed.log"]


def test_trt_makes_the_precisions_that_are_lacking(cli, tmp_path):
    assert cli("onnx", tiny.VIT.name, "--random-weights").code == 0
    assert cli("trt").code == 0
    outcome = cli("trt", "--int8")
    assert outcome.code == 0
    assert "Using exports/tiny_vit" in outcome.err and "Your own images are better" in outcome.err
    assert {path.name for path in tmp_path.glob("exports/*/engines/*.engine")} == {
        "fp16.engine",
        "int8.engine",
    }


def test_a_batch_ranges_plan_is_counted_once(merging_bundle, tmp_path):
    layers = vitexport.build_engine(shutil.copytree(merging_bundle.path, tmp_path / "b")).layers
    steps = len(merging_bundle.manifest.merging.schedule)  # Each has a softmax of its own.
    assert 0 < layers.fused_attention <= layers.softmaxes == tiny.VIT.depth + steps
    assert not any("profile" in each.name for each in layers.product_types)
    assert "[profile 1]" in (tmp_path / "b/engines/fp16.log").read_text()
    assert sum(layers.work.values()) == pytest.approx(1, abs=1e-3)


def test_settings_reach_the_real_builder(bundle, cli):
    assert cli("trt", bundle.path, "--workspace", "1.5G", "--optimization-level", 0).code == 0
    settings = json.loads((bundle.path / "engines/fp16.json").read_text())["settings"]
    assert settings == {
        "weak_typing": False,
        "workspace_mb": 1536,
        "optimization_level": 0,
        "fallback_file": False,
    }


def test_the_real_parser_shows_each_softmax_and_product(vit_bundle):
    graph, library = vit_bundle.manifest.graph, load_library(RTX)
    network = build(library, None, vit_bundle.file("fp16.onnx"), graph, "fp16", Settings(), b"").network
    assert network.softmaxes == tiny.VIT.depth
    assert sum(network.multiply_adds.values()) == multiply_adds(ir.load(vit_bundle.file("fp32.onnx")))


def test_the_real_compiler_is_told_of_turing(vit_bundle):
    """It has no FP32 product there, and the head is one."""
    file, graph = vit_bundle.file("fp16.onnx"), vit_bundle.manifest.graph
    with pytest.raises(BuildError, match=r"head/Gemm.*Turing \(SM75\)"):
        build(
            load_library(RTX), Gpu(name="T4", compute_capability="7.5"), file, graph, "fp16", Settings(), b""
        )


def test_reuse_keeps_its_attention_fused_and_a_frame_adds_few_kernels(reuse_bundle, tmp_path):
    engine = vitexport.build_engine(shutil.copytree(reuse_bundle, tmp_path / "copy"), frame="1920x1080")
    plans = {
        name: Layers(**json.loads((engine.bundle.path / name).with_suffix(".json").read_text())["layers"])
        for name in engine.checks
    }
    assert plans.pop("engines/fp16-frame-1920x1080.engine").kernels <= 10
    assert [each.fused_attention for each in plans.values()] == [2] * 5
