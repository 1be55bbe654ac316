"""Holding a new bundle's whole answer to its library's, and storing that for later checks."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from vitexport import progress
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Draft, Floats
from vitexport.data.calibration import stored_photos
from vitexport.data.folders import readable
from vitexport.errors import GateError, opt, warn
from vitexport.media.images import to_rgb
from vitexport.media.matching import SHAPES
from vitexport.media.sources import read_rgb
from vitexport.models.torch_model import TorchModel
from vitexport.names import ANSWERS
from vitexport.predict.predictor import Predictor
from vitexport.tasks.prediction import Prediction
from vitexport.verify import answers
from vitexport.verify.answers import Answer, Comparison, Library

OWN_IMAGES = 8


def add_answer_check(draft: Draft, model: TorchModel, chosen: tuple[str, ...], own: Sequence[Path]) -> None:
    """`model` is at its own size. The user's `own` images are compared too, and never stored."""
    manifest, stored = draft.manifest, list[tuple[bytes, Answer]]()
    assert model.upstream is not None
    comparison, library = Comparison(manifest, model.upstream.name, chosen), Library(model, manifest)
    paths = [*(photos := stored_photos(manifest.preprocessing)), *own]
    read = list(readable(paths, lambda path: read_rgb(path, manifest.preprocessing)))
    shapes = SHAPES if model.sizes else [manifest.at(each).preprocessing.size for each in manifest.sizes]
    files = list(zip(read, answers.as_files((image for _, image in read), shapes), strict=True))
    with ExitStack() as cleanup:
        specs = [RunSpec(manifest.exact, size=size) for size in manifest.sizes]
        predictor = answers.open_predictor(draft, specs, cleanup)
        for (path, _), file in progress.track(files, "Checking the whole answer"):
            if (theirs := _compare(file, predictor, library, comparison)) and path in photos:
                stored.append((file, theirs))
        check = comparison.check(predictor.how)
    if not check.passed:
        raise GateError(
            f"The bundle does not give the answer of {check.library}: {check.basis}. Nothing was written.",
            f"To read the outputs yourself, pass {opt.task('raw')}. "
            f"To use another preprocessing on purpose, pass {opt.crop} and {opt.interpolation}.",
        )
    if not stored:
        warn(f"{check.library} gives no answer at this size, so the whole answer is not checked.")
        return
    answers.store(draft.stage(ANSWERS), stored)
    draft.record(ANSWERS)
    draft.update(answer=check)


def _compare(file: bytes, predictor: Predictor, library: Library, comparison: Comparison) -> Answer | None:
    """Returns what to store."""
    image, task, chosen = to_rgb(file), predictor.task, comparison.chosen
    ours, pixels = answers.predict(predictor, file)
    theirs, _ = library.ask(image) or (None, None)
    is_same = theirs is not None and comparison.count(ours, theirs)
    if (
        theirs
        and not chosen
        and (step := answers.input_difference(ours, theirs, task.manifest.preprocessing))
    ):
        comparison.differences.append(f"{step} for one of {image.height}x{image.width}")
        return None
    # With another crop or other scores, its post-processing no longer applies.
    if is_same or {"crop", *task.settings} & set(chosen):
        return theirs
    # On our own input, whatever a chosen size or a rounding has changed is the same for both.
    if again := library.on_our_input(image, pixels):
        wanted = Answer.of(pixels, again, task)
        if not task.likeness(ours.answer, wanted.answer).is_same:
            comparison.differences.append(_later_step(predictor, file, again))
        return theirs if chosen or not theirs else wanted
    if theirs and not chosen:
        if answers.are_identical(ours, theirs, task.manifest.preprocessing):
            comparison.differences.append("the network gives other outputs for the same input")
        return ours
    return theirs


def _later_step(predictor: Predictor, file: bytes, theirs: Prediction) -> str:
    outputs = predictor.run([predictor.preprocess(file)])

    def is_among_theirs(ours: Floats) -> bool:
        alike = (each for each in (theirs.outputs or {}).values() if each.size == ours.size)
        return any(np.allclose(ours.ravel(), it.ravel(), atol=0.01 * np.abs(it).max()) for it in alike)

    if all(map(is_among_theirs, outputs.values() if isinstance(outputs, dict) else [outputs])):
        return "the post-processing differs, though the network's outputs are the same"
    return "the network gives other outputs for the same pixels, as when its library passes it a mask"
