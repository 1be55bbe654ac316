"""What each task provides: choosing its outputs, decoding them, showing a result, and comparing two."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from numbers import Real
from typing import Any, BinaryIO, Literal

import numpy as np
from PIL import Image

from vitexport.bundle import Array, Floats, Manifest, Postprocessing, Size, Tensors, TensorSpec, size_key
from vitexport.errors import InputError, Option, opt
from vitexport.names import TaskName
from vitexport.onnx_bytes import Writer, integers
from vitexport.tasks import drawing
from vitexport.tasks.agreement import Agreement, Likeness, Scorer
from vitexport.tasks.classes import Classes, find_classes
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.prompting import Prompt
from vitexport.tasks.rows import RowFormat, with_stride

Shapes = Mapping[str, tuple[int, ...]]
"""A module's outputs by name, without the batch."""
Fields = dict[str, Any]
"""Some of a manifest's, and its graph's `outputs` without the batch."""


TOTAL = "total"
"""Among shortened outputs: a sum of the logits, so that a NaN in any of them still shows."""
SAME = 0.02
"""How far apart two answers may be: of a score, or of the spread of a map or a vector."""
_KEPT_SIDE, _KEPT_VALUES = 96, 1 << 14


class Task(ABC):
    needs: str | None = None
    """The outputs that it takes, in words. None for one vector."""
    telling_names: str | None = None
    """A pattern. A module that has such outputs states this task by naming one of them so."""
    settings: tuple[str, ...] = ()
    """The options of `export` that say how its outputs are read."""
    needs_settings = False
    """Whether those must be stated, since they have no default."""
    takes: tuple[str, ...] = ()
    """The parts of a `Prompt` that it can be given."""
    needs_prompt = False
    has_labels = True
    ranks_classes = False
    """Whether the largest output is the prediction, which a server can then find by itself."""
    is_spatial = False
    """Whether the result is in the image's pixels, so that nothing may be cropped or merged away."""
    finds_objects = False
    """Whether it gives boxes unasked, which can be tracked and counted."""
    chooses_classes = False
    """Whether its result is some of its classes, of which a user may keep fewer."""
    can_be_drawn = True
    can_be_pruned = False
    """Whether `tune` may try it on a smaller image, and with fewer decoder layers and queries."""
    truth: Literal["classes", "groups", "boxes", "masks", "instances", "keypoints"] | None = None
    """What labelled data holds for it. Groups are classes that the model need not know."""
    suffix: str | None = None
    """Of the file that one result is saved in."""
    threshold: float | None = None
    """The score that a result needs, for a task that has scores."""
    columns: tuple[str, ...] = ()
    """Of its results in a table."""
    has_smoothed_disagreement = False
    measure = "of the values are the same"
    """What two final answers agree in."""
    needs_varied_outputs = True
    """Whether calibration images on which the outputs hardly differ are refused."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.labels = manifest, manifest.class_names
        self.flat = RowFormat(tuple(each.of_a_sample() for each in manifest.signature.outputs))
        self.wanted: Array = np.ones(len(self.labels), bool)
        """For each class, whether it is kept."""
        self.postprocessing = manifest.postprocessing or Postprocessing()

    def __str__(self) -> str:
        return f"{self.manifest.output_size} values"

    @property
    def has_image_sized_result(self) -> bool:
        """Maps, masks or tensors, whose memory `result_bytes` gives."""
        return bool(self.suffix) or self.truth == "instances"

    @classmethod
    def choose(cls, shapes: Shapes) -> dict[str, str] | None:
        """For each output that it `needs`, the name of the module's. None if the module has no such."""
        return None

    @classmethod
    def describe(
        cls, name: TaskName, outputs: Sequence[TensorSpec], rows: Floats, stated: Mapping[str, Any]
    ) -> Fields:
        """From the model's outputs on some images, and the settings that its source or the user `stated`."""
        if not outputs:
            return {size_key(name): rows.shape[1]}
        postprocessing = Postprocessing(**stated) if cls.is_spatial else None
        return {"outputs": tuple(map(with_stride, outputs)), "postprocessing": postprocessing}

    def with_threshold(self, threshold: float | None) -> "Task":
        if threshold is None:
            return self
        if self.threshold is None:
            raise InputError(
                f"A threshold is for the scores of classes or boxes, and this model gives {self}.",
                "Leave it out.",
            )
        if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise InputError(f"The threshold {threshold!r} is not a score.", "Pass 0 to 1, such as 0.7.")
        task = copy(self)
        task.threshold = threshold
        return task

    def named(self, names: Classes) -> Array:
        """What `wanted` is for those classes."""
        if not self.chooses_classes:
            raise InputError(f"This model gives {self}, and no classes to keep.", f"Leave out {opt.classes}.")
        return np.isin(np.arange(len(self.labels)), list(find_classes(self.labels, names)))

    def keeping(self, wanted: Array) -> "Task":
        task = copy(self)
        task.wanted = wanted
        return task

    def for_tracking(self) -> "Task":
        """A fainter box may continue a track, and a box of any class has a vote in it."""
        return self.keeping(np.ones_like(self.wanted)).with_threshold((self.threshold or 0) / 2)

    def with_classes(self, prompts: tuple[str, ...]) -> "Task":
        """For a zero-shot model whose logits are those of other prompts."""
        assert self.manifest.text
        if (scores := self.manifest.text.scores) == "softmax" and len(prompts) == 1:
            raise InputError(
                "This model chooses among its prompts, so a single one would always score 100%.",
                "Add another, for whatever else an image may show.",
            )
        classes = {"labels": prompts, "class_ids": None, "classes": len(prompts), "scores": scores}
        return type(self)(self.manifest.model_copy(update=classes)).with_threshold(self.threshold)

    def require_takes(self, prompt: Prompt) -> None:
        for name in (each for each in prompt.given if each not in self.takes):
            raise InputError(
                f"This model gives {self}, and takes no {Option(name)}.",
                "Leave it out. SAM takes points and a box, and ViTPose a box.",
            )

    def feeds(self, prompt: Prompt, size: Size) -> Tensors:
        """What the model is given beside an image of that size."""
        return {}

    @classmethod
    def examples(cls, size: Size) -> list[Prompt]:
        """What it is asked about an image that has no labelled boxes, to check its answers."""
        return [Prompt()]

    @abstractmethod
    def decode(self, outputs: Tensors, into: Prediction, top: int) -> Prediction:
        """Of one sample. `into` already has its source, time and prompt, and for a spatial task its size."""

    def shorten(self, graph: Writer, size: Size) -> list[TensorSpec]:
        """It writes what a GPU can make of large outputs, for frames of that size, that `decode` also takes.

        It returns those tensors without the batch, or none if the outputs are better copied as they are.
        """
        return []

    def suffices(self, short: Tensors) -> bool:
        """Whether a batch of those holds all that this task's result needs."""
        return True

    def result_bytes(self, size: Size, *, saved: bool) -> int:
        """The most memory that it takes to decode, draw and perhaps save the result for such an image."""
        return 4 * 4 * self.flat.width

    @abstractmethod
    def agreement(self, anchors: Floats | None) -> Agreement: ...

    def answer(self, prediction: Prediction) -> Array:
        """So little of a prediction that a bundle can store it for several images."""
        found = prediction.outputs or {"": np.array(prediction.values or prediction.embedding)}
        return np.concatenate([each.ravel()[:: each.size // _KEPT_VALUES | 1] for each in found.values()])

    def likeness(self, ours: Array, theirs: Array) -> Likeness:
        """Of two such answers."""
        is_close = np.abs(ours - theirs) <= SAME * (np.abs(theirs) + np.abs(theirs).mean()) / 2
        return Likeness(bool(is_close.mean() >= 0.99), float(is_close.mean()))

    def accuracy(self, prediction: Prediction, truth: Any) -> float | None:
        """From 0 to 1, for one labelled image. None if that shows nothing."""
        return None

    def scorer(self) -> Scorer | None:
        return None

    def for_scoring(self) -> "Task":
        """As it decodes for its scorer."""
        return self

    def captions(self, prediction: Prediction) -> list[str]:
        """The lines that are printed, or drawn on a video."""
        return []

    def rows(self, prediction: Prediction) -> list[Sequence[Any]]:
        """The cells of its `columns`."""
        return []

    def draw(self, prediction: Prediction, image: Image.Image) -> Image.Image:
        """It may draw on the image itself."""
        return drawing.captioned(image, self.captions(prediction))

    def save(self, prediction: Prediction, file: BinaryIO) -> None:
        """For a task that has a `suffix`."""
        raise NotImplementedError

    def summary(self, output: Floats) -> str | None:
        """One short line, for a report."""
        if len(output) != self.flat.width:  # A thinned row cannot be decoded.
            return None
        if not np.isfinite(output).all():
            return "NaN or infinity"
        lines = self.captions(self._at_input_size(output))
        return ", ".join(lines[:4] + ["..."] * (len(lines) > 4)) or None

    def drawn(self, output: Floats, seen: Image.Image) -> Image.Image | None:
        """Its boxes or its map, on a copy of the image as the model has `seen` it, for a report."""
        if not (self.is_spatial and len(output) == self.flat.width and np.isfinite(output).all()):
            return None
        image = seen.copy()
        image.thumbnail((drawing.PAGE_SIDE, drawing.PAGE_SIDE))
        return self.draw(self._at_input_size(output), image)

    def _at_input_size(self, output: Floats) -> Prediction:
        into = Prediction(None, [], size=self.manifest.preprocessing.size)
        return self.decode(self.flat.split(output), into, 1)

    def tells_apart(self, outputs: Floats) -> bool:
        """Whether these outputs clearly differ in meaning, however little they differ in size."""
        return False


def add_total(graph: Writer, logits: str, axes: int) -> TensorSpec:
    """`axes` is how many they have after the batch."""
    graph.op("ReduceSum", graph.cast(logits, "float32"), integers(*range(1, axes + 1)), name=TOTAL)
    return TensorSpec(name=TOTAL, shape=(1,) * axes)


def thinned(values: Array) -> Array:
    """Evenly spaced pixels of a map."""
    return values[..., :: values.shape[-2] // _KEPT_SIDE + 1, :: values.shape[-1] // _KEPT_SIDE + 1]


def likeliest(fitting: Sequence[str], *usual: str) -> str | None:
    """Of the outputs whose shapes fit, the one that has a usual name, or else the only one."""
    return next((name for name in usual if name in fitting), fitting[0] if len(fitting) == 1 else None)
