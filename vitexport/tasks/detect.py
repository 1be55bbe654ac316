"""Detection. As in DETR, each query has logits and a box, or else the model gives labels, boxes and scores.

YOLO's boxes then need suppressing.
Two models are compared by mAP, with the reference's detections as the truth.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vitexport.bundle import Array, Floats, Manifest, Postprocessing, Size, Tensors, TensorSpec
from vitexport.errors import InputError, opt
from vitexport.names import TaskName
from vitexport.onnx_bytes import Writer, integers
from vitexport.tasks import drawing
from vitexport.tasks.agreement import Agreement, Likeness, Rows, Scorer
from vitexport.tasks.average_precision import MOST_DETECTIONS, CocoScorer, in_common
from vitexport.tasks.classify import as_scores
from vitexport.tasks.prediction import Detections, Prediction
from vitexport.tasks.rows import RowFormat
from vitexport.tasks.same_boxes import SameBoxes
from vitexport.tasks.suppression import unsuppressed
from vitexport.tasks.task import SAME, Fields, Shapes, Task, add_total, likeliest

_LARGEST_FRACTION = 4
"""No box reaches so far beyond the image, so larger numbers are pixels."""
_SAME_CORNER, _BEST = 0.005, 10
"""Of the image's longer side, for so many of an answer's boxes."""
_KEPT, _BEST_OF = 300, "best_"
"""So many queries are copied from a GPU, under their outputs' names with this before them."""
_RANKED = ("labels", "boxes", "scores")


class Detect(Task):
    needs = "logits of shape (batch, queries, classes) and boxes of shape (batch, queries, 4)"
    telling_names = "box|^dets$"
    needs_settings = is_spatial = finds_objects = chooses_classes = can_be_pruned = True
    measure = "of the boxes are the same"
    needs_varied_outputs = False  # Most queries find nothing in any image.
    settings, truth = ("scores", "box_format"), "boxes"
    columns = ("index", "label", "score", "x0", "y0", "x1", "y1")
    threshold: float

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self.threshold, self._names = self.postprocessing.threshold, np.array(self.labels, object)

    def __str__(self) -> str:
        steps, count = self.postprocessing, self.flat.outputs[0].shape[0]
        most = min(steps.top_k, count) if steps.nms_iou and steps.top_k else count
        return f"up to {most} boxes of {len(self.labels)} classes"

    @classmethod
    def choose(cls, shapes: Shapes) -> dict[str, str] | None:
        count, boxes_shape, scores_shape = (shapes.get(name, ()) for name in _RANKED)
        if count and (boxes_shape, scores_shape) == ((*count, 4), count):
            return {name: name for name in _RANKED} if len(count) == 1 else None
        tables = [name for name, shape in shapes.items() if len(shape) == 2]
        fours = [name for name in tables if shapes[name][1] == 4]
        # Four classes look like boxes too. DETR's order then holds: the logits come first.
        boxes = likeliest(fours, "pred_boxes", "boxes", "dets", *fours[1:] * (len(tables) == 2))
        beside = [name for name in tables if boxes and name != boxes and shapes[name][0] == shapes[boxes][0]]
        logits = likeliest(beside, "logits", "pred_logits", "scores")
        return {"logits": logits, "boxes": boxes} if logits and boxes else None

    @classmethod
    def describe(
        cls, name: TaskName, outputs: Sequence[TensorSpec], rows: Floats, stated: Mapping[str, Any]
    ) -> Fields:
        found = RowFormat(tuple(outputs)).split(rows)
        settings = _of_ranked(found["labels"], stated) if "labels" in found else _of_queries(found, stated)
        fields = {name: settings.pop(name) for name in ("classes", "scores")}
        return fields | {"outputs": tuple(outputs), "postprocessing": Postprocessing.model_validate(settings)}

    def queries(self, outputs: Tensors) -> Tensors:
        """Logits and boxes. A detection that the model has ranked is a query with one class's score."""
        if "labels" not in outputs:
            return outputs
        is_its_class = outputs["labels"][:, None] == np.arange(len(self.labels))
        return {"logits": is_its_class * outputs["scores"][:, None], "boxes": outputs["boxes"]}

    def scores(self, queries: Tensors) -> Rows:
        """A row for each query, and a column for each class."""
        return as_scores(queries["logits"], self.manifest.scores)[:, : len(self.labels)]

    def detections(self, outputs: Tensors, threshold: float) -> Detections:
        """With the boxes' corners in the pixels of the model's input."""
        steps, (_, found) = self.postprocessing, self.ranked(outputs, threshold)
        found = found[np.flatnonzero(np.isfinite(found.boxes).all(axis=1))]
        if steps.nms_iou is None:
            return found
        return found[unsuppressed(found.boxes, found.classes, steps.nms_iou, steps.top_k)]

    def ranked(self, outputs: Tensors, threshold: float) -> tuple[Array, Detections]:
        """Before any are suppressed: each object's query, and the object. Without boxes, those are zeros."""
        steps, (queries, classes, scores) = self.postprocessing, self._candidates(outputs)
        best = np.flatnonzero((scores > threshold) & self.wanted[classes])
        best = best[np.argsort(-scores[best], kind="stable")]
        boxes = (
            outputs["boxes"][queries[best]].astype(float) if "boxes" in outputs else np.zeros((len(best), 4))
        )
        if steps.box_format == "cxcywh":
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        if not steps.boxes_in_pixels:
            boxes = boxes * (self.manifest.preprocessing.size[::-1] * 2)
        return queries[best], Detections(classes[best], scores[best], boxes, self._names[classes[best]])

    def _candidates(self, outputs: Tensors) -> tuple[Array, Array, Array]:
        """The query, the class and the score of each."""
        if "labels" in outputs:
            labels = outputs["labels"]
            queries = np.flatnonzero((labels >= 0) & (labels < len(self.labels)))
            return queries, labels[queries].astype(np.intp), outputs["scores"][queries].astype(np.float64)
        scores = self.scores(outputs)
        if self.postprocessing.best_class_only:
            queries, classes = np.arange(len(scores)), scores.argmax(axis=1)
        else:
            count = min(self.postprocessing.top_k or self.flat.outputs[0].shape[0], scores.size)
            best = np.argpartition(-scores.ravel(), count - 1)[:count]
            queries, classes = np.divmod(np.sort(best), scores.shape[1])
        return queries, classes, scores[queries, classes]

    def decode(self, outputs: Tensors, into: Prediction, top: int) -> Prediction:
        assert into.size
        outputs = {name.removeprefix(_BEST_OF): each for name, each in outputs.items()}
        found = self.detections(outputs, self.threshold)
        return replace(into, detections=replace(found, boxes=self.in_image(found.boxes, into.size)))

    def shorten(self, graph: Writer, size: Size) -> list[TensorSpec]:
        """The queries with the best scores."""
        logits, *others = self.flat.outputs
        if [logits.name, *(each.name for each in others)] != ["logits", "boxes"] or logits.shape[0] <= _KEPT:
            return []
        # A sigmoid keeps the order, and a softmax does not.
        scores = (
            graph.op("Softmax", logits.name, axis=2) if self.manifest.scores == "softmax" else logits.name
        )
        best = graph.op("ReduceMax", graph.slice(scores, 2, 0, len(self.labels)), integers(2))
        _, places = graph.outputs("TopK", ["", ""], best, integers(_KEPT), axis=1)
        kept = [
            TensorSpec(name=_BEST_OF + each.name, shape=(_KEPT, each.shape[1])) for each in self.flat.outputs
        ]
        for whole, each in zip(self.flat.outputs, kept, strict=True):
            graph.op("GatherND", whole.name, places, name=each.name, batch_dims=1)
        return [*kept, add_total(graph, logits.name, axes=2)]

    def suffices(self, short: Tensors) -> bool:
        """If even the last that is kept passes the threshold, so may others."""
        last = {"logits": short[f"{_BEST_OF}logits"][:, -1]}
        return bool((self.scores(last) <= self.threshold).all())

    def in_image(self, boxes: Array, size: Size) -> Array:
        """From the pixels of the model's input."""
        y, x, height, width = self.manifest.preprocessing.placed(size)
        boxes = (boxes - (x, y) * 2) * ((size[1] / width, size[0] / height) * 2)
        return (boxes.clip(0, size[::-1] * 2) if self.postprocessing.clips_boxes else boxes).round(2)

    def agreement(self, anchors: Floats | None) -> Agreement:
        return SameBoxes(anchors, self)

    def answer(self, prediction: Prediction) -> Array:
        """A row for each box, whatever its score: the class, the score, and the corners as fractions."""
        assert prediction.detections is not None and prediction.size
        found = prediction.detections[:MOST_DETECTIONS]
        return np.column_stack([found.classes, found.scores, found.boxes / max(prediction.size)])

    def likeness(self, ours: Array, theirs: Array) -> Likeness:
        first, second = (
            _as_detections(it[it[:, 1] > self.postprocessing.threshold]) for it in (ours, theirs)
        )
        is_same = best_are_same(ours, theirs)
        return Likeness(is_same, in_common(first, second), max(len(first), len(second)))

    def accuracy(self, prediction: Prediction, truth: Sequence[Mapping[str, Any]]) -> float | None:
        """How many of the objects are among as many of its best boxes."""
        rows = np.array([(each["category_id"], 1, *each["bbox"]) for each in truth if not each["iscrowd"]])
        if not len(rows) or prediction.detections is None:
            return None
        rows[:, 4:] += rows[:, 2:4]
        return in_common(prediction.detections[: len(rows)], _as_detections(rows)) / len(rows)

    def scorer(self) -> Scorer:
        return CocoScorer()

    def for_scoring(self) -> Task:
        return self.with_threshold(0)

    def captions(self, prediction: Prediction) -> list[str]:
        boxes = prediction.boxes or ()
        lines = ["{} at {},{} to {},{}".format(each, *map(round, each.box)) for each in boxes]
        return [*prediction.count_captions, *(lines or ["nothing found"])]

    def rows(self, prediction: Prediction) -> list[Sequence[Any]]:
        return [(each.index, each.label, each.score, *each.box) for each in prediction.boxes or ()]

    def draw(self, prediction: Prediction, image: Image.Image) -> Image.Image:
        assert prediction.size
        boxes, last = (prediction.boxes or [])[::-1], np.subtract(image.size, 1)
        for each in boxes:
            if each.then and each.then.drawn_by:
                image = each.then.drawn_by.draw(each.then, image)
        pen, width = ImageDraw.Draw(image), max(drawing.label_height(image) // 5, 2)
        scale = np.divide(image.size, prediction.size[::-1])
        placed = [(np.sort(np.reshape(each.box, (2, 2)), axis=0) * scale).clip(0, last) for each in boxes]
        for each, corners in zip(boxes, placed, strict=True):
            pen.rectangle(corners.ravel().tolist(), None, drawing.colour_of(each.index), width)
        drawing.draw_regions(image, prediction, scale)
        for each, corners in zip(boxes, placed, strict=True):  # Last, so that no line crosses a label.
            drawing.draw_label(image, str(each), corners[0], drawing.colour_of(each.index))
        drawing.draw_counts(image, prediction, scale)
        return image


def best_are_same(ours: Array, theirs: Array, may_pair: Array | bool = True) -> bool:
    """Of two answers, even where no box is confident. One of the best may have met a tie.

    `may_pair` says which of our rows and of theirs agree in what they have beside a box.
    """
    limits = np.array([0, SAME, *(_SAME_CORNER,) * 4])
    are_same = (np.abs(ours[:, None] - theirs) <= limits).all(axis=2) & may_pair
    missed = max((~each[:_BEST].any(axis=1)).sum() for each in (are_same, are_same.T))
    return bool(missed <= min(len(theirs), _BEST) // _BEST)


def _as_detections(rows: Array) -> Detections:
    return Detections(rows[:, 0], rows[:, 1], rows[:, 2:], rows[:, 0])


def _of_queries(found: Tensors, stated: Mapping[str, Any]) -> Fields:
    """The values of the logits and boxes suggest what is not stated."""
    logits, boxes = found.values()
    columns, are_scores = logits.shape[2], logits.min() >= 0 and logits.max() <= 1
    looks_empty = columns > 1 and (logits.argmax(2) == columns - 1).mean() > 0.5
    settings = {
        "scores": "given" if are_scores else "softmax" if looks_empty else "sigmoid",
        "box_format": "xyxy" if (boxes[..., 2:] >= boxes[..., :2]).all() else "cxcywh",
        "boxes_in_pixels": bool(np.abs(boxes).max() > _LARGEST_FRACTION),
    } | dict(stated)
    scores = settings["scores"]
    sums_to_one = scores == "softmax" or (scores == "given" and np.allclose(logits.sum(2), 1, atol=1e-3))
    no_object = bool(sums_to_one) and columns > 1
    usual = {"classes": columns - no_object, "has_no_object_class": no_object, "best_class_only": no_object}
    return usual | settings


def _of_ranked(labels: Array, stated: Mapping[str, Any]) -> Fields:
    """Only its source can say how many classes it has, and what its boxes are measured in."""
    if not 0 <= labels.min() <= labels.max() < (stated.get("classes") or 0):
        raise InputError(
            "The model gives labels, boxes and scores, and does not say how to read them.",
            "Export it without its postprocessor, so that it gives logits and boxes. "
            f"Or pass {opt.task('raw')}.",
        )
    if stated.get("scores", "given") != "given":
        raise InputError("The model makes its own scores.", f"Leave out {opt.scores}.")
    return {**stated, "scores": "given"}


TASK = Detect
