"""Several input sizes in one bundle."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from PIL import Image

import vitexport
from tests.support import dense, tiny
from tests.support.drawing import blobs
from tests.support.folders import snapshot
from vitexport import InputError
from vitexport.api.options import parse_sizes
from vitexport.bundle.reading import open_bundle
from vitexport.precision.int8 import search

SIZES = {"48x80": (48, 80), "80x48": (80, 48), "64": (64, 64)}
IMAGES = {"48x80": blobs(0, (160, 90)), "80x48": blobs(1, (90, 160)), "64": blobs(2, (100, 90))}


@pytest.fixture(scope="module")
def checkpoint(vit_bundle):
    return Path(vit_bundle.manifest.checkpoint)


@pytest.fixture(scope="module")
def sized(made_once, checkpoint, photos):
    def export(folder):
        with pytest.MonkeyPatch.context() as patch:
            calls, collect = [], search.collect
            patch.setattr(search, "collect", lambda *given: calls.append(1) or collect(*given))
            options = {"checkpoint": checkpoint, "calib": photos, "fp16": True, "int8": True}
            vitexport.export(
                tiny.VIT.name, size=list(SIZES), output=folder, preprocessing="inception", **options
            )
        assert len(calls) == 1, "it is calibrated once"

    return open_bundle(made_once("sized", export))


@pytest.fixture
def copy(sized, tmp_path):
    return shutil.copytree(sized, tmp_path / "copy")


def test_each_image_gets_what_pytorch_gives_at_its_size(sized, checkpoint):
    with vitexport.load(sized) as model:
        for name, image in IMAGES.items():
            sample = model.preprocess(image)[None]
            wanted = tiny.load(tiny.VIT, checkpoint=checkpoint, size=SIZES[name]).run(sample)
            assert sample.shape[2:] == SIZES[name]
            np.testing.assert_allclose(model.run(sample), wanted, atol=1e-4)
            assert model.predict(image).top[0].score == pytest.approx(
                float(torch.tensor(wanted).softmax(1).max()), abs=1e-4
            )


@pytest.mark.parametrize("stem", ["fp32", "fp16", "int8", "int8-cpu"])
def test_the_weights_are_stored_once(stem, sized, vit_bundle):
    files = sized.manifest.files
    assert {files[f"{stem}-{name}.onnx"].weights for name in SIZES} == {f"{stem}.onnx.data"}
    assert files[f"{stem}.onnx.data"].size < 1.1 * vit_bundle.manifest.files[f"{stem}.onnx"].size
    assert all(files[f"{stem}-{name}.onnx"].check.size == size for name, size in SIZES.items())


def test_fast_decoding_must_hold_at_every_size(sized, monkeypatch):
    def as_photo(image, preprocessing):
        return [image, image.rotate(180) if preprocessing.size == SIZES["80x48"] else image]

    monkeypatch.setattr("vitexport.verify.decoding._as_photo", as_photo)
    found = vitexport.check(sized, precision="fp32", decode="fast").fast_decoding["photos"]
    assert (found.verdict, found.size) == ("fail", SIZES["80x48"])


def test_every_size_is_checked_and_timed(sized, cli):
    stages = vitexport.check(sized).stages
    assert [(each.precision, each.size, each.passed) for each in stages] == [
        (precision, size, True) for precision in ("fp32", "fp16", "int8") for size in SIZES.values()
    ]
    assert "fp16 80x48" in cli("check", sized.path, "--precision", "fp16", "--html", "a.html").out
    timed = vitexport.bench(sized, precision="int8", runs=1).stages
    assert [(each.size, each.speedup, each.peak_memory_mb > 0) for each in timed] == [
        (each, 1, True) for each in SIZES.values()
    ]


def test_your_images_are_checked_at_their_own_sizes_and_scored_together(sized, tmp_path):
    model = vitexport.load(sized)
    for name, image, is_right in (
        ("a", IMAGES["48x80"], 1),
        ("b", IMAGES["80x48"], 1),
        ("c", blobs(3, (60, 99)), 0),
    ):
        folder = tmp_path / str((model.predict(image).top[0].index + 1 - is_right) % 10)
        folder.mkdir(exist_ok=True)
        image.save(folder / f"{name}.png")
    with pytest.warns(vitexport.VitexportWarning, match="None of these images goes to the size 64"):
        report = vitexport.check(sized, data=tmp_path, precision="fp32")
    assert (report.reference, report.samples, report.reference_top1) == ("PyTorch", 3, 2 / 3)
    assert [(each.size, each.samples, each.top1) for each in report.stages] == [
        ((48, 80), 1, 2 / 3),
        ((80, 48), 2, 2 / 3),
    ]


def test_a_board_builds_only_the_sizes_that_it_needs(copy, cli, fake_gpu):
    wrong = cli("trt", copy, "--size", "1920x1080")
    assert (wrong.code, "go to 80x48: pass --size 80x48" in wrong.err) == (2, True)
    assert cli("trt", copy, "--size", "80x48").code == 0
    assert [each.file for each in fake_gpu.builds] == ["fp16-80x48.onnx"]
    for name, image in IMAGES.items():
        image.save(f"{name}.png")
    outcome = cli("predict", copy, "80x48.png", "48x80.png", "--json")
    found, missing = map(json.loads, outcome.out.splitlines())
    assert outcome.code == 2 and found["top"] and "48x80, which has no fp16 engine" in missing["error"]
    checked = cli("check", copy)
    assert (checked.code, "no engine here: 48x80, 64" in checked.err) == (0, True)
    assert cli(*shlex.split(missing["error"].partition("Build it with: vitexport")[2])).code == 0
    assert cli("predict", copy, "80x48.png", "48x80.png").code == 0
    assert [each.name for each in vitexport.info(copy).engines] == [
        "engines/fp16-48x80.engine",
        "engines/fp16-80x48.engine",
    ]
    fake_gpu.assert_clean()


def test_tune_builds_only_those_sizes_too(copy, fake_gpu):
    assert vitexport.tune(copy, backend="tensorrt", size=64).winner.passed
    assert [each.file for each in fake_gpu.builds] == ["fp16-64.onnx", "int8-64.onnx"]


def test_the_real_compiler_reads_the_shared_weights(copy):
    pytest.importorskip("tensorrt_rtx")
    engine = vitexport.build_engine(copy, precision="int8", size="80x48")
    assert engine.path.name == "int8-80x48.engine" and engine.layers.work["int8"] > 0.5


def test_damaged_weights_are_named(copy):
    (copy / "fp16.onnx.data").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"fp16\.onnx\.data has 3 bytes"):
        vitexport.load(copy, precision="fp16")


def test_other_weights_give_a_graph_another_hash(tmp_path):
    """An engine knows its source by that."""
    hashes = set()
    for change in (0, 1):
        with torch.no_grad():
            (module := dense.Detector()).trunk.mix.weight[0, 0] += change
        bundle = vitexport.export(module, size=[(16, 24), (24, 16)], output=tmp_path, **dense.AS_DETR)
        hashes.add(bundle.manifest.files["fp32-24x16.onnx"].sha256)
    assert len(hashes) == 2
    found = vitexport.load(bundle).predict(Image.new("RGB", (30, 50)), threshold=0)
    assert (len(found.boxes), found.size) == (6, (50, 30))
    single = vitexport.export(module, size=16, output=tmp_path, **dense.AS_DETR)
    assert set(snapshot(tmp_path)) == {"bundle.json", *single.manifest.files}


def test_random_weights_are_the_same_at_every_size_and_tokens_merge(cli, photos):
    made = cli(
        "onnx", tiny.VIT.name, "--random-weights", "--size", 64, "--size", "48x96", "--merge-tokens", 1
    )
    bundle = open_bundle(f"exports/{tiny.VIT.name}")
    assert made.code == 0 and "--size 64 --size 48x96" in cli("info", bundle.path).out
    first, second = (
        {
            each.const_value.offset
            for each in ir.load(bundle.file(name)).graph.initializers.values()
            if isinstance(each.const_value, ir.ExternalTensor)
        }
        for name in ("unmerged-64.onnx", "unmerged-48x96.onnx")
    )
    assert len(first) > 10 and len(second - first) == 1, "only the position table differs"


def test_a_smaller_size_keeps_the_same_fraction_of_its_tokens(checkpoint, tmp_path):
    options = {
        "checkpoint": checkpoint,
        "preprocessing": "inception",
        "merge_schedule": {0: 13},
        "min_agreement": 0.5,
    }
    bundle = vitexport.export(tiny.VIT.name, size=[64, "32x64"], output=tmp_path / "b", **options)
    kept = [
        [node.inputs[1].const_value.numpy().item() for node in ir.load(file).graph if node.op_type == "TopK"]
        for file in (bundle.file("fp32-64.onnx"), bundle.file("fp32-32x64.onnx"))
    ]
    assert (bundle.manifest.merging.of_tokens, kept) == (17, [[13], [13 * 9 // 17]])


def test_inspect_shows_the_size_that_predict_uses(sized, tmp_path):
    (found,) = vitexport.inspect(sized, image=IMAGES["80x48"], output=tmp_path / "seen").models
    assert (found.name, found.picture.shape[:2]) == (f"{sized.path.name}-80x48", SIZES["80x48"])
    assert found.answer == f"class {vitexport.load(sized).predict(IMAGES['80x48']).top[0]}"


def test_a_pack_takes_one_size_however_it_is_written(sized, tmp_path):
    for size in (64, "64X64", (64, 64)):
        assert vitexport.pack(sized, "triton", size=size, output=tmp_path).source == "fp32-64.onnx"
    with pytest.raises(InputError, match="one of 48x80, 64 as `size`"):
        vitexport.pack(sized, "triton", size=["64", "48x80"], output=tmp_path)


def test_samples_of_two_sizes_are_not_one_batch(sized):
    with vitexport.load(sized) as model, pytest.raises(InputError, match="samples of one size"):
        model.run(list(map(model.preprocess, IMAGES.values())))


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ([224, 320], [(224, 320)]),
        (np.array([224, 320]), [(224, 320)]),
        (["224", "224x320", "224x224"], [(224, 224), (224, 320)]),
        ([(32, 48), 64], [(32, 48), (64, 64)]),
    ],
)
def test_two_numbers_are_one_size(given, sizes):
    assert parse_sizes(given) == sizes


@pytest.mark.parametrize(
    ("given", "says"),
    [(["240x320", "480x640"], "same proportions"), ([(16, 16 + 8 * n) for n in range(9)], "too many")],
)
def test_sizes_that_cannot_share_a_bundle(given, says):
    with pytest.raises(InputError, match=says):
        vitexport.export("t2t_vit_7", size=given)
