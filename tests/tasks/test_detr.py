"""DETR with its published weights, against transformers' own post-processing."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps

import vitexport
from vitexport import Detections, Prediction
from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle.variants import Variant
from vitexport.data.datasets import read_dataset
from vitexport.media.preprocess import preprocess
from vitexport.tasks import task_of
from vitexport.tasks.average_precision import CocoScorer, in_common
from vitexport.verify.checks import open_rounding, rows

pytestmark = pytest.mark.real_weights
NAME = "facebook/detr-resnet-50"
CONFIDENT = (0.5, 0.7, 0.9)


def with_their_detections(paths, size):
    model = transformers.DetrForObjectDetection.from_pretrained(NAME).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(NAME, backend="pil")
    for path in paths:
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        image.info.pop("icc_profile", None)  # transformers would ignore it, and we would not.
        inputs = processor(image, size={"height": size[0], "width": size[1]}, return_tensors="pt")
        with torch.no_grad():
            (found,) = processor.post_process_object_detection(model(**inputs), 0.5, [image.size[::-1]])
        order = found["scores"].argsort(descending=True)
        yield image, {name: each[order].numpy() for name, each in found.items()}


def errors(ours, theirs):
    """The largest in a box, in pixels, and in a score."""
    assert [each.index for each in ours.boxes] == theirs["labels"].tolist()
    boxes = np.reshape([each.box for each in ours.boxes], (-1, 4)) - theirs["boxes"]
    return np.abs(boxes).max(initial=0), np.abs([each.score for each in ours.boxes] - theirs["scores"]).max(
        initial=0
    )


def measured(bundle, paths):
    """FP32's errors, and each other file's mAP50 by the score from which PyTorch's boxes are the truth."""
    task, preprocessing, exact = (
        task_of(bundle.manifest).for_scoring(),
        bundle.manifest.preprocessing,
        vitexport.load(bundle),
    )
    runners = {f"{each}.onnx": open_rounding(bundle, RunSpec(Variant(each))) for each in ("fp16", "int8")}
    runners["int8-cpu.onnx"] = open_pipeline(bundle, RunSpec(Variant("int8")))
    scorers, worst = {(name, least): CocoScorer() for name in runners for least in CONFIDENT}, np.zeros(2)
    for image, theirs in with_their_detections(paths, preprocessing.size):
        worst = np.maximum(worst, errors(exact.predict(image), theirs))
        objects = [
            (
                score,
                {"category_id": int(index), "bbox": [*box[:2], *box[2:] - box[:2]], "area": 1, "iscrowd": 0},
            )
            for score, index, box in zip(theirs["scores"], theirs["labels"], theirs["boxes"], strict=True)
        ]
        for name, runner in runners.items():
            (row,) = rows(runner, preprocess(image, preprocessing)[None])
            ours = task.decode(task.flat.split(row), Prediction(None, [], size=image.size[::-1]), 1)
            for least in CONFIDENT:
                scorers[name, least].add(ours, [each for score, each in objects if score > least])
    return worst, {key: each.metrics()["map50"] for key, each in scorers.items()}


def test_fp32_gives_transformers_boxes(shared, tmp_path):
    model, found = vitexport.load(vitexport.export(f"hf:{NAME}", size="192x256", output=tmp_path)), []
    for image, theirs in with_their_detections(
        sorted((shared / "images/eval").glob("*/*"))[::40], (192, 256)
    ):
        box, score = errors(ours := model.predict(image), theirs)
        assert box <= 1 and score <= 0.01
        found += [each.label for each in ours.boxes]
    assert {"dog", "person"} <= set(found)


@pytest.mark.full_size
def test_fp16_and_int8_keep_pytorchs_detections(shared, tmp_path):
    options = {"size": "480x640", "fp16": True, "int8": True, "calib": shared / "images/calibration"}
    bundle = vitexport.export(f"hf:{NAME}", output=tmp_path, **options)
    (box, score), maps = measured(bundle, sorted((shared / "images/eval").glob("*/*")))
    assert box <= 1 and score <= 0.01 and bundle.manifest.quantization.int8_share >= 0.5
    assert {key: each for key, each in maps.items() if each < (0.99 if "fp16" in key[0] else 0.95)} == {}
    assert min(maps["int8.onnx", 0.5], maps["int8-cpu.onnx", 0.5]) >= 0.97
    assert vitexport.build_engine(bundle, precision="int8").layers.work["int8"] >= 0.5


@pytest.mark.full_size
def test_with_no_options_it_is_as_good_as_transformers_pipeline(shared, tmp_path, record_property):
    bundle = vitexport.export(f"hf:{NAME}", output=tmp_path)
    model, pipeline = vitexport.load(bundle), transformers.pipeline("object-detection", NAME, device="cpu")
    scorers, found, confident = (CocoScorer(), CocoScorer()), 0, 0
    for sample in read_dataset(shared / "coco/instances_val.json", bundle.manifest):
        ours, results = model.predict(sample.path, threshold=0), pipeline(str(sample.path), threshold=0)
        rows = np.array(
            [(model.labels.index(it["label"]), it["score"], *it["box"].values()) for it in results]
        )
        theirs = Detections(rows[:, 0].astype(int), rows[:, 1], rows[:, 2:], rows[:, 0])
        for scorer, each in zip(scorers, (ours, Prediction(None, [], detections=theirs)), strict=True):
            scorer.add(each, sample.truth(ours.size))
        if ours.size[0] > ours.size[1]:
            sure = theirs[theirs.scores > 0.9]
            found += in_common(sure, ours.detections[ours.detections.scores > 0.5])
            confident += len(sure)
    maps = [each.metrics()["map"] for each in scorers]
    record_property("figures", {"maps": maps, "found": found, "confident": confident})
    assert abs(maps[0] - maps[1]) <= 0.01 and found >= 0.95 * confident > 0
