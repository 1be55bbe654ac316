"""A user's detector: its boxes, its gate, and its mAP."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from PIL import ExifTags, Image

import vitexport
from tests.support import dense
from tests.support.damage import int8, times
from tests.support.drawing import blobs, difference, write_video
from tests.support.graphs import Function
from tests.support.loading import opened
from vitexport import InputError, Prediction
from vitexport.bundle.graphs import TensorSpec
from vitexport.bundle.writing import editing
from vitexport.tasks import task_of
from vitexport.tasks.average_precision import CocoScorer, Matches
from vitexport.tasks.detect import Detect
from vitexport.tasks.prediction import Detections
from vitexport.tasks.rows import joined
from vitexport.verify.checks import new_drift
from vitexport.verify.gates import Budget, judge_fp32

PORTRAIT = blobs(3, (120, 160))


@pytest.fixture(scope="module")
def model(detector):
    return vitexport.load(detector)


def objects_of(classes, scores, boxes):
    return Detections(*map(np.array, (classes, scores, boxes, ["cat"] * len(classes))))


def corners(prediction):
    return np.array([each.box for each in prediction.boxes])


def test_boxes_are_in_the_pixels_of_the_image_inside_the_letterbox(model):
    sample = model.preprocess(PORTRAIT)
    assert np.ptp(sample[0, :, :12]) == np.ptp(sample[0, :, 36:]) == 0 < np.ptp(sample[0, :, 12])
    logits, boxes = (each[0].detach() for each in dense.Detector()(torch.tensor(sample[None])).values())
    scores, classes = logits.softmax(1)[:, :3].max(1)
    best = scores.argsort(descending=True)[: (scores > 0.5).sum()]
    x, y, width, height = (boxes[best] * torch.tensor([48, 32, 48, 32])).T
    wanted = 5 * torch.stack([x - width / 2 - 12, y - height / 2, x + width / 2 - 12, y + height / 2], 1)
    found = model.predict(PORTRAIT)
    assert [each.index for each in found.boxes] == classes[best].tolist() != []
    np.testing.assert_allclose(corners(found), wanted, atol=0.01)
    assert 0 < len(model.predict(PORTRAIT, threshold=0.9).boxes) < len(found.boxes)
    assert {name: each.shape for name, each in model.run(sample[None]).items()} == dict.fromkeys(
        ("logits", "boxes"), (1, 24, 4)
    )


def test_fast_decoding_and_turning_leave_them_in_the_upright_originals_pixels(model, tmp_path):
    large, exif = PORTRAIT.resize((480, 640)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    large.rotate(90, expand=True).save(tmp_path / "turned.jpg", quality=98, exif=exif)
    write_video(tmp_path / "turned.mp4", [large.rotate(-90, expand=True)], rotation=90)
    wanted = corners(model.predict(large))[0]
    for decode in ("exact", "fast"):
        found = [*model.stream(tmp_path, decode=decode), model.predict(np.asarray(large), decode=decode)]
        assert [each.size for each in found] == [(640, 480)] * 3
        assert all(np.abs(corners(each) - wanted).max(axis=1).min() < 4 for each in found)


def test_the_command_prints_and_draws_them(cli, detector, model, tmp_path):
    PORTRAIT.save(tmp_path / "a.png")
    best = model.predict(PORTRAIT).boxes[0]
    line = json.loads(cli("predict", detector.path, "a.png", "--json", "--annotate", "out.png").out)
    assert line["boxes"][0] == {
        "index": best.index,
        "label": best.label,
        "score": best.score,
        "box": [*best.box],
    }
    assert 0.02 < (difference(Image.open("out.png"), PORTRAIT).max(axis=2) > 0).mean() < 0.9
    assert f"  {best} at " in cli("predict", detector.path, "a.png", "a.png", "--annotate", "drawn").out
    assert sorted(each.name for each in (tmp_path / "drawn").iterdir()) == [
        "a-2.annotated.jpg",
        "a.annotated.jpg",
    ]
    nothing = cli("predict", detector.path, "a.png", "--threshold", "1", "--json").out
    assert json.loads(nothing) == {"source": "a.png", "size": [160, 120], "boxes": []}
    for mistake, says in [
        (["--annotate", "a.png"], "is the image itself"),
        (["--threshold", "50"], "is not a score"),
        (["--views", "2"], "cannot be averaged"),
    ]:
        assert says in cli("predict", detector.path, "a.png", *mistake).err


def coco_of(predictions, ids):
    images = [{"id": at, "file_name": each.source.rpartition("/")[2]} for at, each in enumerate(predictions)]
    objects = [
        {
            "image_id": at,
            "category_id": ids[it.label],
            "bbox": [*it.box[:2], *np.subtract(it.box[2:], it.box[:2])],
        }
        for at, each in enumerate(predictions)
        for it in each.boxes
    ]
    categories = [{"id": number, "name": name.upper()} for name, number in ids.items()]
    return {"images": images, "annotations": objects, "categories": categories}


def test_check_reads_cocos_json(cli, detector, model, tmp_path):
    (tmp_path / "val").mkdir()
    (file := tmp_path / "annotations" / "instances_val.json").parent.mkdir()
    for seed in range(6):
        blobs(900 + seed).save(tmp_path / "val" / f"{seed}.png")
    content = coco_of(list(model.stream(tmp_path / "val")), {"<bus>": 1, "cat": 17, "dog; big": 40})
    file.write_text(json.dumps(content))
    printed = cli("check", detector.path, "--data", file, "--precision", "fp16", "--html", "page.html").out
    assert "has mAP 100.0%, mAP50 100.0%, mAP75 100.0%" in printed
    page = (tmp_path / "page.html").read_text()
    assert "<dt>mAP50" in page and "and below it FP16" in page and "<bus>" not in page
    for each in content["annotations"]:
        each["bbox"][0] += each["bbox"][2] / 4
    file.write_text(json.dumps(content))
    (stage,) = vitexport.check(detector, data=file, precision="fp16").stages
    assert stage.metrics["map75"] < 0.2 < 0.8 < stage.metrics["map50"]


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_the_gates_map_is_pycocotools(seed):
    random, ours, theirs = np.random.default_rng(seed), Matches(), CocoScorer()
    for _ in range(3):
        starts = random.uniform(0, 30, (5, 2))
        truth = objects_of(random.integers(0, 3, 5), np.ones(5), np.hstack([starts, starts + 20]))
        near = truth[random.integers(0, 5, 9)]
        classes, scores = np.where(random.random(9) < 0.8, near.classes, 3), -np.sort(-random.random(9))
        ours.add(found := objects_of(classes, scores, near.boxes + random.normal(0, 2.5, (9, 4))), truth)
        objects = [
            {"category_id": int(index), "bbox": [*start, 20, 20], "area": 400, "iscrowd": 0}
            for index, start in zip(truth.classes, starts, strict=True)
        ]
        theirs.add(Prediction(None, [], detections=found), objects)
    assert ours.mean_average_precision() == pytest.approx(theirs.metrics()["map50"])


def test_the_gate_ignores_the_queries_order_and_nothing_else(detector):
    wanted = detector.references()[1]
    logits, boxes = task_of(detector.manifest).flat.split(wanted).values()

    def drift(*outputs):
        found = new_drift(detector.manifest)
        found.add(joined(outputs), wanted)
        return found

    shuffled = drift(logits[:, ::-1], boxes[:, ::-1])
    assert (judge_fp32(shuffled).outcome, shuffled.top1_agreement) == ("pass", 1)
    assert "in boxes" in (moved := judge_fp32(drift(logits, boxes + 1e-3))).basis and not moved.passed
    one_nan = logits.copy()
    one_nan[0, 0, 0] = np.nan
    for outputs in [(logits[..., [1, 0, 2, 3]], boxes), (logits, boxes[..., [1, 0, 3, 2]]), (one_nan, boxes)]:
        assert not Budget(0.97, False).judge_new(drift(*outputs)).passed
        assert not judge_fp32(drift(*outputs)).passed
    assert drift(logits, boxes * (1, 1, 0.4, 1)).top1_agreement < 0.2


def test_int8_is_judged_by_map_and_a_damaged_file_fails(detector, tmp_path):
    made = detector.manifest.files["int8.onnx"].check
    assert "mAP50" in made.basis and made.top1_agreement >= 0.9
    with editing(shutil.copytree(detector, tmp_path / "copy")) as draft:
        int8(("*/MatMulInteger*", 3, times(2))).do(draft, "int8-cpu.onnx")
        draft.commit()
    assert vitexport.check(tmp_path / "copy", precision="int8").verdict == "fail"


def test_an_engine_gives_every_output(detector, model, fake_gpu, tmp_path):
    bundle = shutil.copytree(detector, tmp_path / "copy")
    assert vitexport.build_engine(bundle, precision="fp32").verified
    images = [PORTRAIT, blobs(4), blobs(5)] * 3
    for backend in ("tensorrt", "openvino"):
        with vitexport.load(bundle, backend=backend) as other:
            for ours, wanted in zip(other.predict(images), model.predict(images), strict=True):
                np.testing.assert_allclose(corners(ours), corners(wanted), atol=0.02)


@pytest.mark.parametrize(
    ("logits", "boxes", "read_as"),
    [
        ([-5, -4, 6], [0.5, 0.5, 0.2, 0.2], ("softmax", 2, "cxcywh", False, True)),
        ([-3, -4, -5], [0.1, 0.2, 0.3, 0.4], ("sigmoid", 3, "xyxy", False, False)),
        ([0.1, 0.2, 0.7], [5, 5, 20, 30], ("given", 2, "xyxy", True, True)),
        ([0.1, 0.2, 0.1], [20, 20, 5, 5], ("given", 3, "cxcywh", True, False)),
    ],
)
def test_a_bare_modules_conventions_are_read_from_its_outputs(logits, boxes, read_as):
    outputs = TensorSpec(name="logits", shape=(1, 3)), TensorSpec(name="boxes", shape=(1, 4))
    found = Detect.describe("detect", outputs, np.array([logits + boxes]), {})
    steps = found["postprocessing"]
    assert (
        found["scores"],
        found["classes"],
        steps.box_format,
        steps.boxes_in_pixels,
        steps.best_class_only,
    ) == read_as
    told = Detect.describe(
        "detect", outputs, np.array([logits + boxes]), {"scores": "sigmoid", "box_format": "cxcywh"}
    )
    assert (told["classes"], told["postprocessing"].box_format) == (3, "cxcywh")


def test_what_is_read_from_its_outputs_is_only_suggested(tmp_path):
    with pytest.raises(InputError, match="how its logits become scores; or the format of its boxes") as stop:
        vitexport.export(dense.Detector(), size=dense.SIZE, preprocessing="imagenet", output=tmp_path)
    assert "`scores='softmax'` `box_format='cxcywh'`" in stop.value.fix


def test_a_tuple_is_a_detector_in_either_order():
    swapped = Function(
        lambda m, x: (x.flatten(1)[:, :28].view(-1, 7, 4), x.flatten(1)[:, :63].view(-1, 7, 9))
    )
    found = opened(swapped, size=(16, 16))
    assert (found.task, [(each.name, each.shape) for each in found.outputs]) == (
        "detect",
        [("logits", (7, 9)), ("boxes", (7, 4))],
    )


@pytest.mark.parametrize(
    ("options", "says"), [({"crop": 0.875}, "takes no crop"), ({"merge_tokens": 2}, "need all of them")]
)
def test_nothing_may_be_cropped_or_merged_away(options, says, tmp_path):
    with pytest.raises(InputError, match=says):
        vitexport.export(dense.Detector(), size=dense.SIZE, output=tmp_path, **dense.AS_DETR, **options)


def test_a_task_without_scores_takes_no_threshold(segmenter):
    with pytest.raises(InputError, match="is for the scores of classes or boxes"):
        task_of(segmenter.manifest).with_threshold(0.5)


@pytest.mark.parametrize("size", [(960, 720), (720, 960), (540, 960), (960, 300)])
def test_a_pages_boxes_can_be_read_on_a_phone(size, detector):
    found = Prediction(None, [], size=size[::-1], detections=objects_of([0], [0.9], [(100, 100, 500, 280)]))
    drawn = np.asarray(task_of(detector.manifest).draw(found, Image.new("RGB", size))).any(axis=2)
    shown = min(310 / size[0], 520 / size[1])
    line, label = drawn[200, :300].sum(), drawn[:100, 100].sum() / 1.25
    assert shown * line >= 2 and shown * label >= 12
