"""Checking a pack where it is served. The fake builds nvinfer's engine, and `serve` stands in for Triton."""

import json
import shutil
import socket
import sys

import onnx
import pytest
import torch
from torch import nn

import vitexport
from tests.support.fakes import board
from vitexport import GateError, InputError
from vitexport.backends.tensorrt import build
from vitexport.bundle.writing import editing


def start_nvinfer(pack, batch=1, profile=False):
    """It hands the ONNX file to the parser as it is, and saves the engine beside it."""
    trt, source = sys.modules["tensorrt"], pack.path / pack.source
    builder = trt.Builder(logger := Quiet())
    network, config = builder.create_network(2), builder.create_builder_config()
    assert trt.OnnxParser(network, logger).parse_from_file(str(source))
    config._profiles, config.progress_monitor = [(1, batch, batch)] * profile, logger
    engine = source.with_name(f"{source.name}_b{batch}_gpu0_fp32.engine")
    engine.write_bytes(builder.build_serialized_network(network, config))
    return engine


class Quiet:
    def __getattr__(self, name):
        return lambda *_: True


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_engine_that_nvinfer_built_is_checked_without_the_bundle(
    precision, bundle, cli, fake_gpu, tmp_path
):
    said = cli("pack", bundle.path, "--for", "deepstream", "--precision", precision)
    assert "Then: vitexport check-pack deepstream/copy" in said.err
    pack = vitexport.pack(bundle, "deepstream", precision=precision)
    shutil.rmtree(bundle.path)
    early = cli("check-pack", pack.path)
    assert (early.code, "has no engine yet" in early.err) == (2, True)
    engine = start_nvinfer(pack)
    report = json.loads((good := cli("check-pack", pack.path, "--json")).out)
    (check,) = report["checks"].values()
    assert (good.code, list(report["checks"]), check["samples"]) == (0, [engine.name], 12)
    assert check["precision"] == precision

    fake_gpu.spoil = lambda logits: logits[..., ::-1]
    bad = cli("check-pack", pack.path)
    assert (bad.code, "FAILED" in bad.out, f"{engine.name} drifts from PyTorch" in bad.err) == (1, True, True)
    fake_gpu.failing = {"deserialize"}
    assert "the TensorRT that built it" in cli("check-pack", pack.path).err
    fake_gpu.assert_clean()


def test_a_smaller_batch_size_and_a_packed_engine(detector, fake_gpu, tmp_path):
    pack = vitexport.pack(detector, "deepstream", output=tmp_path)
    start_nvinfer(pack, batch=1, profile=True)
    assert vitexport.check_pack(pack.path).passed
    engine = vitexport.build_engine(shutil.copytree(detector.path, tmp_path / "copy"), precision="int8")
    report = vitexport.check_pack(vitexport.pack(engine.bundle, "deepstream", output=tmp_path / "d").path)
    assert (list(report.checks), report.passed) == (["int8.engine"], True)


def test_tritons_model_is_checked_in_the_running_server(detector, vit_bundle, cli, tmp_path):
    pack = vitexport.pack(detector, "triton", name="bundle")
    other = vitexport.pack(vit_bundle, "triton", name="other")
    with vitexport.serve(detector, port=0) as server:
        outcome = cli("check-pack", pack.path, "--url", server.url.removeprefix("http://"))
        assert (outcome.code, f"bundle, in the server at {server.url}" in outcome.out) == (0, True)
        assert "refuses other with status 404" in cli("check-pack", other.path, "--url", server.url).err
    with vitexport.serve(detector, port=0, precision="int8") as server:
        assert vitexport.check_pack(pack.path, url=server.url).verdict == "fail"
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        outcome = cli("check-pack", pack.path, "--url", "{}:{}".format(*unheard.getsockname()))
    assert (outcome.code, "does not answer" in outcome.err) == (3, True)


def test_what_cannot_be_checked(vit_bundle, cli, tmp_path):
    triton, deepstream = (vitexport.pack(vit_bundle, each).path for each in ("triton", "deepstream"))
    for arguments, says in (
        ([triton], "Add --url localhost:8000"),
        ([triton, "--url", "file:///tmp"], "not the address of an HTTP server"),
        ([triton, "--url", "localhost:port"], "not the address of an HTTP server"),
        ([deepstream, "--url", "localhost:8000"], "Leave out --url"),
        ([vit_bundle.path], "is not a pack"),
    ):
        outcome = cli("check-pack", *arguments)
        assert (outcome.code, says in outcome.err) == (2, True), outcome.err
    assert f"Check it with vitexport check-pack {triton}" in cli("check", triton).err
    (deepstream / "reference.npz").write_bytes(b"")
    assert "is damaged: reference.npz has 0 bytes" in cli("check-pack", deepstream).err


def test_nvinfer_is_not_left_to_build_what_tensorrt_misreads(bundle, tmp_path):
    with editing(bundle) as draft:
        draft.update(not_in_tensorrt=("Resize by a scale that gives no whole size (in neck)",))
        draft.commit()
    with pytest.raises(InputError, match=r"lacks Resize .* \(in neck\).* or a wrong one"):
        vitexport.pack(bundle, "deepstream", output=tmp_path)


class Sampler(nn.Module):
    """It reads between pixels with GridSample, as RT-DETR's deformable attention does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.places, self.head = nn.Linear(3, 32), nn.Linear(48, 10)

    def forward(self, images):
        grid = (4 * self.places(images.mean((2, 3)))).sin().unflatten(1, (4, 4, 2))
        return self.head(nn.functional.grid_sample(images, grid, align_corners=False).flatten(1))


def test_a_model_samples_as_it_should_from_new_and_earlier_bundles(tmp_path, fake_gpu, monkeypatch):
    bundle = vitexport.export(Sampler(), size=16, preprocessing="imagenet", output=tmp_path / "bundle")
    with monkeypatch.context() as patch:
        patch.setattr(build, "respelled", lambda path: None)
        assert vitexport.build_engine(bundle, precision="fp32", retry=False).verified

        with editing(bundle) as draft:  # As earlier releases wrote it.
            model = onnx.load(draft.file("fp32.onnx"))
            for node in (each for each in model.graph.node if each.op_type == "GridSample"):
                node.attribute.append(onnx.helper.make_attribute("mode", "linear"))
            onnx.save(model, draft.stage("fp32.onnx"))
            draft.record("fp32.onnx")
            earlier = draft.commit()
        with pytest.raises(GateError, match="drifts"):
            vitexport.build_engine(earlier, precision="fp32", retry=False)

    for module in board.ABSENT:
        monkeypatch.setitem(sys.modules, module, None)
    pack = vitexport.pack(earlier, "deepstream", output=tmp_path / "d")
    start_nvinfer(pack)
    assert vitexport.check_pack(pack.path).passed
    assert vitexport.build_engine(earlier, precision="fp32", retry=False).verified
    for_triton = vitexport.pack(earlier, "triton", output=tmp_path / "t", backend="cpu").path / "1/model.onnx"
    assert for_triton.read_bytes() == (pack.path / "fp32.onnx").read_bytes()
    assert earlier.damage("fp32.onnx") is None
