import json
import shutil
from pathlib import Path

import pytest

import vitexport
from tests.support.pictures import blobs
from vitexport.bundle.writing import editing
from vitexport.graph import files
from vitexport.graph.editing import Emitter, constant


@pytest.fixture
def labelled(vit_bundle, tmp_path):
    """Ten pictures, of which the model gets seven right."""
    model = vitexport.load(vit_bundle)
    for seed in range(100, 110):
        answer, runner_up = model.predict(blobs(seed), top=10).top[::9]
        folder = tmp_path / "data" / str(answer.index if seed < 107 else runner_up.index)
        folder.mkdir(parents=True, exist_ok=True)
        blobs(seed).save(folder / f"{seed}.png")
    return tmp_path / "data"


def test_json_on_labelled_pictures(vit_bundle, labelled, cli):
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
        draft.annotate(name, record.check, record.reference_noise)
        draft.commit()
    outcome = cli("check", bundle.path, "--json", *(["--data", labelled] if with_data else []))
    stages = json.loads(outcome.out, parse_constant=pytest.fail)["stages"]
    assert (outcome.code, [stage["precision"] for stage in stages if not stage["passed"]]) == (1, [name[:4]])
