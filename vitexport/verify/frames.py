"""The gate on a frame size's engines: the same frames go through them, and through the exact path."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from vitexport import progress
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import Runner
from vitexport.backends.tensorrt.frames import FrameEngines, built_frames
from vitexport.bundle import Bundle, Check, Pixels, Size, Tensors
from vitexport.data.calibration import stored_photos
from vitexport.errors import InputError, warn
from vitexport.media.changes import as_planes, grey_levels
from vitexport.media.frames import EXACT, VideoFrame
from vitexport.media.images import read_image
from vitexport.tasks import task_of
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.rows import joined
from vitexport.verify import checks
from vitexport.verify.decoding import MIN_AGREEMENT
from vitexport.verify.gates import Verdict

MOST_LEVELS = 2
"""By which any value of the model's input may differ from the exact path's."""
_GRAIN = 6
"""Grey levels. An enlarged photo lacks the fine detail on which a wrong filter would show."""
_BT_709, _BT_601 = 1, 5


def check_frame_engines(bundle: Bundle, pipeline: Pipeline, engines: FrameEngines, size: Size) -> Check:
    preprocessing, drift = pipeline.manifest.preprocessing, checks.new_drift(pipeline.manifest)
    errors, differing = [], 0
    for frame in _frames(pipeline, size):
        ours = np.asarray(engines.preprocess(frame))
        exact = frame.pixels(preprocessing, EXACT)
        difference = as_planes(ours.astype(np.float32) - exact, preprocessing) * grey_levels(preprocessing)
        errors.append(np.abs(difference).max())
        got, wanted = (pipeline.run(_batch(each, preprocessing.frames)) for each in (ours, exact))
        drift.add(joined(got.values()), joined(wanted.values()))
        differing += bool(engines.after and not _gives_the_same(pipeline, engines.after, got, size))
    verdict = checks.budget(bundle.manifest, MIN_AGREEMENT).judge(drift)
    error = round(float(np.max(errors)), 2)
    basis = f"the input is within {error:g} grey levels (at most {MOST_LEVELS}), {verdict.basis}"
    basis += f"; {differing} of its shortened results differ" * bool(engines.after)
    outcome = verdict.outcome if error <= MOST_LEVELS and not differing else "fail"
    ran = checks.RunInfo(
        pipeline.spec, f"{' and '.join(it.what for it in engines.runners)}, with {pipeline.how}"
    )
    return checks.to_check(ran, "exact decoding of frames", drift, Verdict(outcome, basis))


def open_checked(bundle: Bundle, pipeline: Pipeline, size: Size) -> FrameEngines | None:
    """None where it has none for such frames, which the host then preprocesses."""
    if pipeline.spec.backend != "tensorrt" or not (built := built_frames(bundle)):
        return None
    try:
        if size not in built:
            fix = f"Build one with: {bundle.call_to_build(pipeline.spec.precision, frame=size)}"
            raise InputError(f"There is no engine for frames of {size[1]}x{size[0]}.", fix)
        engines = FrameEngines.open(bundle, size)
    except InputError as error:
        warn(f"The CPU preprocesses these frames. {error}")
        return None
    if rebuild := engines.before.fix_if_it_drifts:
        checks.enforce(check_frame_engines(bundle, pipeline, engines, size), rebuild)
    return engines


def _frames(pipeline: Pipeline, size: Size) -> Iterator[VideoFrame]:
    """The built-in photos, in the colours of both HD and SD video."""
    import av

    grain = _GRAIN * np.random.default_rng(0).standard_normal((*size, 1), np.float32)
    photos = stored_photos(pipeline.manifest.preprocessing)
    for place, path in enumerate(progress.track(photos, "Checking the frames' engine")):
        pixels = np.asarray(ImageOps.fit(read_image(path), size[::-1], Image.Resampling.BILINEAR)) + grain
        rgb = av.VideoFrame.from_ndarray(np.rint(pixels).clip(0, 255).astype(np.uint8), format="rgb24")
        yuv = rgb.reformat(format="yuv420p")
        yuv.colorspace = _BT_709 if place % 2 else _BT_601
        yield VideoFrame(yuv)


def _batch(pixels: Pixels, frames: int | None) -> Pixels:
    return np.array([[pixels] * frames if frames else pixels])


def _gives_the_same(pipeline: Pipeline, after: Runner, outputs: Tensors, size: Size) -> bool:
    task, into = task_of(pipeline.manifest).for_scoring(), Prediction(None, [], size=size)
    both = after.infer(after.graph.feeds(outputs)), outputs
    short, whole = (task.decode({name: it[0] for name, it in each.items()}, into, 1) for each in both)
    return task.likeness(task.answer(short), task.answer(whole)).is_same
