"""`vitexport.load`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from vitexport.backends.choice import choose, choose_one, open_pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Bundle, StrPath, open_bundle, reopen_bundle
from vitexport.errors import warn
from vitexport.names import BackendOption, Precision
from vitexport.predict.predictor import OpenFrames, OpenReuse, Predictor
from vitexport.verify import frames, reuse, text
from vitexport.verify.checks import caveat, check_on_references, enforce, lossy_file

Opener = Callable[[StrPath], Predictor]


def load(
    bundle: StrPath,
    *,
    precision: Precision | None = None,
    backend: BackendOption = "auto",
    threads: int | None = None,
    streaming: bool = True,
) -> Predictor:
    """Load a bundle for inference. Without a precision, the tuned one runs, or else the most exact.

    A factorised ViViT runs its spatial and temporal encoders apart. Without `streaming` it runs whole, as
    suits single clips.
    """
    opened = open_bundle(bundle)
    specs = choose_one(opened, choose(opened, precision, backend, threads), streaming)
    return _open(opened, specs, partial(load_second, precision, backend, threads))


def reloader(bundle: Bundle, specs: Sequence[RunSpec], open_second: Opener) -> Callable[[], Predictor]:
    """Loads the very same predictor again, in any process that sees the bundle."""
    return partial(
        _reload, bundle.path.absolute(), bundle.fingerprint(specs[0].precision), specs, open_second
    )


def _reload(path: Path, fingerprint: str, specs: Sequence[RunSpec], open_second: Opener) -> Predictor:
    return _open(reopen_bundle(path, fingerprint, specs[0].precision), specs, open_second)


def load_second(
    precision: Precision | None, backend: BackendOption, threads: int | None, path: StrPath
) -> Predictor:
    """With the first model's options, and its own usual precision if it lacks that one."""
    has_it = precision in open_bundle(path).manifest.precisions
    return load(path, precision=precision if has_it else None, backend=backend, threads=threads)


def _open(bundle: Bundle, specs: Sequence[RunSpec], open_second: Opener) -> Predictor:
    with ExitStack() as cleanup:
        pipelines = [cleanup.enter_context(open_pipeline(bundle, each)) for each in specs]
        for pipeline in pipelines:
            lossy = lossy_file(bundle.manifest, pipeline.spec)
            if narrow := caveat(bundle.manifest, pipeline.spec.variant, lossy):
                warn(narrow)
            if pipeline.fix_if_it_drifts:
                enforce(check_on_references(bundle, pipeline), pipeline.fix_if_it_drifts)
        cleanup.pop_all()
    reload = reloader(bundle, specs, open_second)
    open_text = partial(text.open_checked, bundle, specs[0])
    return Predictor(pipelines, bundle, reload, open_text, open_second, *for_videos(bundle))


def for_videos(bundle: Bundle) -> tuple[OpenReuse, OpenFrames]:
    return partial(reuse.open_checked, bundle), partial(frames.open_checked, bundle)
