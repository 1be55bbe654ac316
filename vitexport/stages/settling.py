"""No guess decides a result: where nothing states a setting, the export stops and names the option."""

from collections.abc import Collection, Iterator
from pathlib import Path

from vitexport.bundle import Manifest
from vitexport.errors import GateError, InputError, opt
from vitexport.models.torch_model import Doubt, TorchModel
from vitexport.stages.trials import Subject, Trials, spelled
from vitexport.tasks import task_of


def require_settled(subject: Subject, given: Collection[str], images: Path | None) -> None:
    """`given` are the options that the user has passed. Labelled `images` are a second opinion."""
    manifest = subject.manifest
    if manifest.random_weights:
        return
    doubts = [
        it for it in _doubts(subject.model, manifest) if not {it.option, *it.also_settled_by} & {*given}
    ]
    is_as_published = manifest.weights.origin == "published" and {*given} <= {"labels", "size", "task"}
    trials = None if is_as_published and not doubts else Trials.on(images, subject)
    better = trials.best([each.option for each in doubts]) if trials else {}
    if doubts:
        likeliest = {name: it for each in doubts for name, it in each.likeliest.items() if name not in given}
        raise _unstated(doubts, likeliest | dict(better), trials, manifest)
    # Where all is wrong, as with labels in another order, any change can seem a gain.
    if trials and better and (trials.accuracy(better) >= 0.5 or not trials.is_near_chance()):
        raise GateError(
            f"Other settings do far better than those that are stated. "
            f"{trials.figures('the stated settings')}",
            f"Pass {spelled(better)}, or check how the model was trained.",
        )
    if trials and trials.is_near_chance():
        raise GateError(
            f"The model does no better than chance. {trials.figures('the stated settings')}",
            f"Check its weights, and the order of its {opt.labels}. "
            f"If those are not the images' labels, give {opt.calib} the images alone.",
        )


def _doubts(model: TorchModel, manifest: Manifest) -> Iterator[Doubt]:
    yield from model.doubts
    task = task_of(manifest)
    if task.needs_settings and "scores" not in model.stated:
        yield Doubt("how its logits become scores", {"scores": manifest.scores})
    if task.needs_settings and "box_format" not in model.stated:
        yield Doubt("the format of its boxes", {"box_format": task.postprocessing.box_format})


def _unstated(
    doubts: list[Doubt], options: dict[str, object], trials: Trials | None, manifest: Manifest
) -> InputError:
    names = {each.option for each in doubts}
    cause = f"Nothing states {'; or '.join(each.what for each in doubts)}."
    fix = []
    if trials:
        own = {name: it for each in doubts for name, it in each.likeliest.items() if name != "task"}
        cause += f" {trials.figures(spelled(own) or 'no change')}"
    if "preprocessing" in names:
        fix.append(
            f"{opt.preprocessing} takes imagenet (ImageNet's mean and deviation), inception (0.5 for both), "
            f"unit (0 to 1), or your own transform as train.py:val_transform. "
            f"Or pass {opt.mean} with {opt.std}."
        )
    if "scores" in names:
        fix.append("Scores are a softmax where the last class is no object, as in DETR, and else a sigmoid.")
    if "size" in names:
        fix.append("The size is your images' own height and width.")
    can_be_tried = task_of(manifest).truth not in (None, "groups") and names - {"size", "task"}
    if can_be_tried and not trials:
        fix.append(f"With labelled images as {opt.calib('DIR')}, each candidate is tried on them.")
    return InputError(
        cause, " ".join([*fix, f"If it was trained in the likeliest way, add: {spelled(options)}"])
    )
