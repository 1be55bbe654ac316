import shutil

import pytest
from PIL import Image

import vitexport
from tests.support.folders import snapshot
from tests.support.pictures import blobs, write_folder
from vitexport.pipeline import int8_stage
from vitexport.precision.tensorrt_form import tensorrt_form


def noise(bundle):
    return bundle.manifest.files["int8-cpu.onnx"].check.noise


def test_a_tighter_budget_puts_layers_back_until_it_holds(bundle, photos):
    assert bundle.manifest.quantization.float_layers == ()
    limit = 0.8 * noise(bundle)
    tighter = vitexport.quantize(bundle, calib=photos, min_agreement=1 - limit / 4)
    made = tighter.manifest.quantization
    assert made.float_layers and made.int8_layers
    assert {*made.float_layers, *made.int8_layers} == set(bundle.manifest.quantization.int8_layers)
    assert (made.calibration_pictures, made.held_out_pictures) == (30, 10)
    assert noise(tighter) <= limit
    assert vitexport.check(tighter).passed


@pytest.mark.parametrize("budget", ["0.99999", "1"])
def test_a_hopeless_budget_exits_1_and_changes_nothing(budget, bundle, cli):
    before = snapshot(bundle.path)
    outcome = cli("quantize", bundle.path, "--min-agreement", budget)
    assert (outcome.code, "misses the budget" in outcome.err) == (1, True)
    assert snapshot(bundle.path) == before


def test_the_tensorrt_form_has_a_gate_of_its_own(bundle, monkeypatch):
    def without_the_heads_bias(integer_model, batches):
        model = tensorrt_form(integer_model, batches)
        model.graph[-1].replace_input_with(2, None)
        return model

    monkeypatch.setattr(int8_stage, "tensorrt_form", without_the_heads_bias)
    with pytest.raises(vitexport.GateError, match="misses the budget"):
        vitexport.quantize(bundle)


def test_the_same_pictures_give_the_same_files_and_a_black_one_does_no_harm(bundle, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "pictures")
    assert vitexport.quantize(bundle, calib=folder).manifest.files == bundle.manifest.files
    Image.new("RGB", (64, 64)).save(folder / "0 black.png")
    with pytest.warns(vitexport.VitexportWarning, match="one flat colour left out: 1"):
        assert vitexport.quantize(bundle, calib=folder).manifest.files == bundle.manifest.files


def test_a_narrow_calibration_comes_with_a_warning(bundle, tmp_path):
    for seed in range(40):
        Image.blend(Image.new("RGB", (96, 80), "grey"), blobs(seed), 0.05).save(tmp_path / f"{seed}.bmp")
    with pytest.warns(vitexport.VitexportWarning, match="only on pictures like the calibration's"):
        vitexport.quantize(bundle, calib=tmp_path)


def test_one_picture_is_enough_to_run(bundle, tmp_path):
    made = vitexport.quantize(
        bundle, calib=write_folder(tmp_path / "one", 1), min_agreement=0.9
    ).manifest.quantization
    assert (made.calibration_pictures, made.held_out_pictures) == (1, 12)
