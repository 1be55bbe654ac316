"""Gathering what the HTML report of a check shows."""

from contextlib import ExitStack
from os import fspath
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Bundle, Check, StrPath
from vitexport.data.calibration import stored_inputs
from vitexport.media.preprocess import as_image
from vitexport.media.sources import read_sample
from vitexport.names import METRICS
from vitexport.report import pages
from vitexport.tasks import task_of
from vitexport.verify.changes import CheckWithChanges, Flip
from vitexport.verify.checks import budget_of
from vitexport.verify.drift import Drifted
from vitexport.verify.timing import one_run, rounds_within, time_interleaved
from vitexport.verify.verdicts import Verdicts

if TYPE_CHECKING:
    from vitexport.precision.attribution import Attribution

_SECONDS_OF_TIMING = 2
_FLIPS_SHOWN = 24
"""With their images. The rest are listed."""


def latencies(bundle: Bundle, specs: list[RunSpec]) -> dict[int, float]:
    """Median milliseconds, by a stage's place."""
    timed = {place: each for place, each in enumerate(specs) if not each.is_widened}
    with ExitStack() as cleanup:
        pipelines = (cleanup.enter_context(open_pipeline(bundle, each)) for each in timed.values())
        calls = [one_run(bundle, each) for each in pipelines]
        times = time_interleaved(calls, rounds_within(calls, _SECONDS_OF_TIMING)) if calls else []
    return dict(zip(timed, map(median, times), strict=True))


def write(
    path: Path,
    bundle: Bundle,
    data: StrPath | None,
    verdicts: Verdicts,
    times: dict[int, float],
    layers: "list[Attribution] | None",
    peaks: dict[str, float] | None,
) -> None:
    lossy = [
        (check, worst)
        for check, worst in zip(verdicts.checks, verdicts.worst, strict=True)
        if not (check.streaming or check.form) and check.variant != bundle.manifest.exact
    ]
    changed = [
        check
        for check in verdicts.checks
        if isinstance(check, CheckWithChanges) and (check.flipped or any(check is each for each, _ in lossy))
    ]
    flipped = {flip.source for check in changed for flip in check.flipped[:_FLIPS_SHOWN]}
    # For each image, what each stage that is wrong about it gives.
    wrong: dict[str, list[tuple[Check, Flip]]] = {}
    for check in verdicts.checks:
        for flip in check.wrong if isinstance(check, CheckWithChanges) else ():
            wrong.setdefault(flip.source, []).append((check, flip))
    preprocessing, task = bundle.manifest.preprocessing, task_of(bundle.manifest)
    page = pages.render(
        "check.html",
        name=bundle.path.resolve().name,
        manifest=bundle.manifest,
        data=None if data is None else fspath(data),
        verdicts=verdicts,
        stages=[
            {
                "check": check,
                "target": budget_of(bundle.manifest, check.variant).min_agreement,
                "megabytes": _size(bundle, check) / 1e6,
                "ms": times.get(place),
            }
            for place, check in enumerate(verdicts.checks)
        ],
        changed=changed,
        wrong=list(wrong.values()),
        task=task,
        agreement=task.agreement(None).name,
        metrics=METRICS,
        flips_shown=_FLIPS_SHOWN,
        thumbnails={
            source: pages.image_url(as_image(read_sample(Path(source), preprocessing), preprocessing))
            for source in flipped.union(list(wrong)[:_FLIPS_SHOWN])
        },
        layers=layers,
        peaks=peaks,
        worst=[(check, [_card(bundle, check, each) for each in worst.samples]) for check, worst in lossy],
    )
    pages.write(path, page)


def _size(bundle: Bundle, check: Check) -> int:
    manifest, variant = bundle.manifest, check.variant
    graphs = manifest.graphs_of("streaming" if check.streaming else "whole", check.size)
    names = [
        each.engine(variant) if check.backend == "tensorrt" else each.onnx(variant, for_cpu=True)
        for each in graphs
    ]
    paths = map(bundle.locate, {each for name in names for each in manifest.with_weights(name)})
    return sum(path.stat().st_size for path in paths if path.exists())


def _card(bundle: Bundle, check: Check, drifted: Drifted) -> dict[str, object]:
    manifest, source = bundle.manifest.at(check.size), drifted.source
    if isinstance(source, Path):
        name, sample = f"{source.parent.name}/{source.name}", read_sample(source, manifest.preprocessing)
    else:
        name = stored_inputs(manifest.preprocessing).paths[source].name
        sample = bundle.references(check.size)[0][source]
    task, got, wanted = task_of(manifest), drifted.got, drifted.wanted
    image = as_image(sample, manifest.preprocessing)
    with np.errstate(all="ignore"):
        cosine = float(got @ wanted / (np.linalg.norm(got) * np.linalg.norm(wanted)))
        predictions = [task.summary(each) for each in (wanted, got)]
    drawn = [pages.image_url(each, 480) for row in (wanted, got) if (each := task.drawn(row, image))]
    return {
        "name": name,
        "images": drawn if len(drawn) == 2 else [pages.image_url(image)],
        "error": drifted.error,
        "cosine": cosine,
        "predictions": predictions if any(predictions) else None,
        "differs": task.ranks_classes and got.argmax() != wanted.argmax(),
    }
