import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import vitexport
from tests.support.damage import int8, times
from tests.support.drawing import blobs
from vitexport.bundle.writing import editing
from vitexport.graph import files
from vitexport.graph.editing import Emitter, constant


@pytest.fixture
def labelled(vit_bundle, tmp_path):
    """Ten images, of which the model gets seven right."""
    model = vitexport.load(vit_bundle)
    for seed in range(100, 110):
        answer, runner_up = model.predict(blobs(seed), top=10).top[::9]
        folder = tmp_path / "data" / str(answer.index if seed < 107 else runner_up.index)
        folder.mkdir(parents=True, exist_ok=True)
        blobs(seed).save(folder / f"{seed}.png")
    return tmp_path / "data"


def test_json_on_labelled_images(vit_bundle, labelled, cli):
    (next(labelled.iterdir()) / "cut.png").touch()
    outcome = cli("check", vit_bundle.path, "--data", labelled, "--json")
    report = json.loads(outcome.out)
    assert (outcome.code, report["samples"], report["reference"], report["reference_top1"]) == (
        0,
        10,
        "PyTorch",
        0.7,
    )
    assert "cut.png is empty" in outcome.err
    assert [(stage["precision"], stage["backend"], stage["passed"]) for stage in report["stages"]] == [
        (precision, "cpu", True) for precision in ("fp32", "fp16", "int8")
    ]
    fp32, fp16, int8 = report["stages"]
    assert (fp32["top1"], fp32["top1_agreement"], fp32["cosine"]) == (0.7, 1, pytest.approx(1))
    assert 0 < fp32["max_abs_error"] < fp16["max_abs_error"] < int8["max_abs_error"]
    assert "every FP16 tensor rounded" in fp16["how"]


def test_without_labels_there_is_no_top1(vit_bundle, cli):
    report = json.loads(cli("check", vit_bundle.path, "--json", "--precision", "int8").out)
    assert (report["samples"], "reference_top1" in report, "top1" in report["stages"][0]) == (
        12,
        False,
        False,
    )


def test_a_checkpoint_that_has_changed_is_not_taken_for_the_reference(bundle, labelled, tmp_path):
    changed = Path(shutil.copy(bundle.manifest.weights.source, tmp_path))
    changed.write_bytes(changed.read_bytes() + b"x")
    with editing(bundle) as draft:
        draft.update(weights=draft.manifest.weights.model_copy(update={"source": str(changed)}))
        draft.commit()
    with pytest.warns(vitexport.VitexportWarning, match=r"compared with fp32\.onnx"):
        report = vitexport.check(bundle, data=labelled)
    assert (report.reference, report.reference_top1, report.passed) == ("fp32.onnx", 0.7, True)
    assert report.stages[0].reference == "PyTorch's stored logits"


@pytest.mark.parametrize("name", ["fp32.onnx", "fp16.onnx", "int8-cpu.onnx"])
@pytest.mark.parametrize(("factor", "with_data"), [(1.3, False), (1.3, True), (float("nan"), False)])
def test_a_stage_that_drifts_exits_1(name, factor, with_data, bundle, labelled, cli):
    with editing(bundle) as draft:
        model, record = files.load(draft.file(name)), draft.manifest.files[name]
        head = model.graph[-1]
        head.replace_input_with(1, Emitter(head).constant(constant(head.inputs[1]) * factor, "spoiled"))
        files.save(model, draft.stage(name))
        draft.record(name)
        draft.annotate([name], record.check, record.reference_noise)
        draft.commit()
    outcome = cli("check", bundle.path, "--json", *(["--data", labelled] if with_data else []))
    stages = json.loads(outcome.out, parse_constant=pytest.fail)["stages"]
    assert (outcome.code, [stage["precision"] for stage in stages if not stage["passed"]]) == (1, [name[:4]])


def spoil(bundle, factor=1, **recorded):
    """With the head's weights scaled, and another record of what the file gave when it was made."""
    with editing(bundle) as draft:
        int8(("head/*", 1, times(factor))).do(draft, "int8-cpu.onnx")
        draft.annotate(["int8-cpu.onnx"], draft.manifest.files["int8-cpu.onnx"].check, **recorded)
        draft.commit()


def test_inconclusive_says_how_many_more_images_and_only_strict_refuses_it(vit_bundle, cli):
    plain, strict = (
        cli("check", vit_bundle.path, "--precision", "int8", *more) for more in ([], ["--strict"])
    )
    assert (plain.code, strict.code) == (0, 1)
    assert "inconclusive" in plain.out and "passed" not in plain.out and "122 more images" in plain.out
    assert cli("check", vit_bundle.path, "--precision", "fp32", "--strict").code == 0


def test_enough_new_images_pass(vit_bundle, cli, tmp_path):
    model = vitexport.load(vit_bundle)
    for seed in range(100, 260):
        best, second = model.predict(blobs(seed), top=2).top
        if best.score > 1.1 * second.score:
            blobs(seed).save(tmp_path / f"{seed}.bmp")
    outcome = cli("check", vit_bundle.path, "--data", tmp_path, "--precision", "int8", "--strict", "--json")
    (stage,) = json.loads(outcome.out)["stages"]
    assert (outcome.code, stage["verdict"], stage["agreement_interval"][0] > 0.97) == (0, "pass", True)


def test_a_file_that_was_always_far_off_fails_by_the_floor(bundle, cli):
    spoil(bundle, -1, reference_noise=100)
    outcome = cli("check", bundle.path, "--precision", "int8")
    assert (outcome.code, "the floor" in outcome.out, "too narrow" in outcome.err) == (1, True, True)


def test_duplicates_count_once_and_calibration_images_not_at_all(vit_bundle, cli, tmp_path):
    for name in ("a.png", "b.png", "c.bmp"):
        blobs(100).save(tmp_path / name)
    blobs(101).save(tmp_path / "new.png")
    blobs(7).save(tmp_path / "renamed.bmp")
    outcome = cli("check", vit_bundle.path, "--data", tmp_path, "--precision", "int8", "--json")
    report = json.loads(outcome.out)
    assert (report["samples"], report["stages"][0]["samples"], report["verdict"]) == (2, 2, "inconclusive")
    assert len(report["left_out"]["duplicates"]) == 2 and "renamed.bmp" in outcome.err
    assert report["left_out"]["calibration"] == [str(tmp_path / "renamed.bmp")]


@pytest.mark.parametrize(
    ("seed", "lowest"), [(100, 0.025), (7, 0)], ids=["of a new image", "of a calibration image"]
)
def test_near_copies_are_all_measured_but_cannot_pass(seed, lowest, vit_bundle, tmp_path):
    for place in range(130):
        (image := blobs(seed)).putpixel(divmod(place, 20), (255, 0, 255))
        image.save(tmp_path / f"{place}.bmp")
    (stage,) = vitexport.check(vit_bundle, data=tmp_path, precision="int8").stages
    assert (stage.samples, stage.top1_agreement, stage.verdict) == (130, 1, "inconclusive")
    assert stage.agreement_interval == pytest.approx((lowest, 1), abs=1e-4)


@pytest.mark.parametrize("is_recorded", [True, False], ids=["by fingerprint", "by folder"])
def test_the_calibration_folder_cannot_pass(is_recorded, bundle, photos):
    with editing(bundle) as draft:
        changes = {"min_agreement": 0.5} | ({"calibration": "gone"} if is_recorded else {"fingerprints": ()})
        draft.update(quantization=draft.manifest.quantization.model_copy(update=changes))
        draft.commit()
    report = vitexport.check(bundle, data=photos, precision="int8")
    assert (report.verdict, len(report.left_out.calibration)) == ("inconclusive", 40)
    assert report.stages[0].agreement_interval[0] > 0.5


def test_what_changed_is_listed_by_image_pair_and_class(bundle, labelled, cli):
    spoil(bundle, -1, reference_noise=0.1)
    (stage,) = json.loads(cli("check", bundle.path, "--data", labelled, "--precision", "int8", "--json").out)[
        "stages"
    ]
    models = [vitexport.load(bundle, precision=precision) for precision in ("fp32", "int8")]
    rows = [
        (str(path), int(path.parent.name), *(model.predict(path).top[0].index for model in models))
        for path in sorted(labelled.glob("*/*"))
    ]
    flips = [row for row in rows if row[2] != row[3]]
    assert flips and flips == [
        (each["source"], *(each[key]["index"] for key in ("truth", "reference", "predicted")))
        for each in stage["flipped"]
    ]
    assert [
        ((each["reference"]["index"], each["predicted"]["index"]), each["count"])
        for each in stage["confused_pairs"]
    ] == Counter(row[2:] for row in flips).most_common()
    assert sum(each["samples"] for each in stage["per_class"]) == 10
    for each in stage["per_class"]:
        _, truth, reference, predicted = map(
            np.array, zip(*(row for row in rows if row[1] == each["index"]), strict=True)
        )
        figures = [np.mean(same) for same in (reference == predicted, predicted == truth, reference == truth)]
        assert [each["top1_agreement"], each["top1"], each["reference_top1"]] == pytest.approx(figures)


@pytest.mark.parametrize("command", [("check",), ("check", "--data", "data"), ("bench", "--runs", 1)])
def test_a_stage_that_cannot_load_does_not_stop_the_others(command, bundle, labelled, cli, monkeypatch):
    monkeypatch.setattr("vitexport.verify.timing.peak_megabytes", lambda *_: None)
    with editing(bundle) as draft:
        draft.stage("int8-cpu.onnx").write_text("from a later ONNX Runtime")
        draft.record("int8-cpu.onnx")
        draft.commit()
    outcome, table = cli(*command, bundle.path, "--json"), cli(*command, bundle.path)
    report = json.loads(outcome.out)
    assert (outcome.code, table.code, report["stages"][0]["precision"]) == (3, 3, "fp32")
    assert [(each["precision"], "cannot load" in each["error"]) for each in report["not_run"]] == [
        ("int8", True)
    ]
    assert re.search(r"^int8 .*not run: ONNX Runtime", table.out, re.MULTILINE)
