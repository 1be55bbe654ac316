"""`vitexport.load`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from vitexport.backends.choice import choose, choose_one, open_runner
from vitexport.backends.runner import RunSpec
from vitexport.bundle.names import BackendOption, Precision
from vitexport.bundle.reading import Bundle, StrPath, open_bundle, reopen_bundle
from vitexport.errors import warn
from vitexport.predict.predictor import Predictor
from vitexport.tasks import task_of
from vitexport.verify.budgets import caveat, lossy_file
from vitexport.verify.checks import check_on_references, enforce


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
    return _open(opened, choose_one(opened, choose(opened, precision, backend, threads), streaming))


def reloader(bundle: Bundle, spec: RunSpec) -> Callable[[], Predictor]:
    """Loads the very same predictor again, in any process that sees the bundle."""
    return partial(_reload, bundle.path.absolute(), bundle.fingerprint(spec.precision), spec)


def _reload(path: Path, fingerprint: str, spec: RunSpec) -> Predictor:
    return _open(reopen_bundle(path, fingerprint, spec.precision), spec)


def _open(bundle: Bundle, spec: RunSpec) -> Predictor:
    with ExitStack() as cleanup:
        runner = cleanup.enter_context(open_runner(bundle, spec))
        if narrow := caveat(bundle.manifest, spec.variant, lossy_file(bundle.manifest, spec)):
            warn(narrow)
        if runner.fix_if_it_drifts:
            enforce(check_on_references(bundle, runner), runner.fix_if_it_drifts)
        cleanup.pop_all()
    runners = {bundle.manifest.preprocessing.size: runner}
    return Predictor([task_of(bundle.manifest)], runners, reloader(bundle, spec))
