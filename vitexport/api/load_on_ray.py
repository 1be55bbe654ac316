"""`vitexport.load_on_ray`."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from threading import Event
from typing import Any

from vitexport.api.load import load_second, reloader
from vitexport.backends.choice import choose, choose_one
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Bundle, StrPath, open_bundle
from vitexport.data.text import read_prompts
from vitexport.errors import InputError, opt
from vitexport.media.live.cameras import is_live
from vitexport.names import Anchor, BackendOption, Decode, Precision
from vitexport.phrases import counted
from vitexport.predict.analytics import Analytics
from vitexport.predict.cluster import Cluster, Needs, backend_for, shards
from vitexport.predict.files import files_in
from vitexport.predict.mqtt import publishing
from vitexport.predict.predictor import GivenViews, Loaded, Predictor, Prompts
from vitexport.predict.saving import columns_of, require_savable, saving, without_own
from vitexport.tasks import task_of
from vitexport.tasks.classes import Classes
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.prompting import Numbers
from vitexport.tasks.regions import Regions


class ClusterPredictor(Loaded):
    """A model that runs on a Ray cluster's nodes, and not in this process."""

    def __init__(
        self, cluster: Cluster, bundle: Bundle, specs: list[RunSpec], reload: Callable[[], Predictor]
    ) -> None:
        self._cluster, self._reload, self._needs = cluster, reload, Needs.of(specs[0])
        self._workers = cluster.workers(self._needs)
        how = cluster.call(partial(_how_it_runs, self._reload), self._needs)
        super().__init__(
            task_of(bundle.manifest), specs[0], f"{how}, on up to {counted(self._workers, 'Ray worker')}"
        )

    def stream(
        self,
        *paths: StrPath,
        top: int = 5,
        output: StrPath | None = None,
        views: GivenViews = None,
        every: int = 1,
        hop: int | None = None,
        duration: float | None = None,
        decode: Decode = "auto",
        threshold: float | None = None,
        csv: StrPath | None = None,
        overwrite: bool = False,
        points: Iterable[Numbers] | None = None,
        not_points: Iterable[Numbers] | None = None,
        box: Numbers | None = None,
        prompts: Prompts | None = None,
        classes: Classes | None = None,
        track: bool = False,
        line: Regions | None = None,
        zone: Regions | None = None,
        anchor: Anchor = "middle",
        then: StrPath | None = None,
        mqtt: str | None = None,
        reuse: bool = True,
    ) -> Generator[Prediction, None, None]:
        """What a local predictor's `stream` gives for files and folders, in the same order."""
        require_savable(output, self.task)
        analytics = Analytics.parse(self.task, track, line, zone, anchor, then, 0)
        names = [os.fspath(path) for path in paths]
        if any(map(is_live, names)):
            raise InputError("A camera cannot be distributed over a cluster.", f"Leave out {opt.ray}.")
        if not (files := [name for name, _ in files_in(without_own(names, output, csv))]):
            return
        folder = None if all(Path(name).is_absolute() for name in names) else Path.cwd()
        options: dict[str, Any] = {"top": top, "threshold": threshold, "views": views, "decode": decode}
        options |= {"points": points, "not_points": not_points, "box": box}
        options |= {"prompts": None if prompts is None else read_prompts(prompts)}
        options |= {"classes": classes, "track": track, "line": line, "zone": zone, "anchor": anchor}
        options |= {"then": then and Path(then).absolute(), "reuse": reuse}
        start = partial(_start, self._reload, folder, **options, every=every, hop=hop, duration=duration)
        groups = shards(files, self._workers, Path)
        with closing(self._cluster.map(start, groups, self._needs, "Predicting")) as results:
            predictions, columns = chain.from_iterable(results), columns_of(analytics, then)
            saved = saving(predictions, self.task, output, csv, overwrite, Event(), columns)
            yield from publishing(saved, mqtt, analytics, is_live=False)

    def close(self) -> None:
        self._cluster.close()


def load_on_ray(
    bundle: StrPath,
    address: str,
    *,
    precision: Precision | None = None,
    backend: BackendOption = "auto",
    threads: int | None = None,
    streaming: bool = True,
) -> ClusterPredictor:
    """As `load`, for a large archive. Each node must see the bundle and the files under the same paths.

    `threads` is for each worker, and by default 1.
    """
    opened = open_bundle(bundle)
    with ExitStack() as cleanup:
        cluster = cleanup.enter_context(closing(Cluster(address)))
        settled = backend_for(cluster, opened, precision, backend)
        specs = choose(opened, precision, settled, 1 if threads is None else threads)
        specs = choose_one(opened, specs, streaming)
        reload = reloader(opened, specs, partial(load_second, precision, settled, specs[0].threads))
        model = ClusterPredictor(cluster, opened, specs, reload)
        cleanup.pop_all()
    return model


def _how_it_runs(reload: Callable[[], Predictor]) -> str:
    with reload() as model:
        return model.how


def _start(
    reload: Callable[[], Predictor], folder: Path | None, **options: Any
) -> Callable[[list[str]], list[Prediction]]:
    """In a worker, which is a process of its own."""
    try:
        if folder:
            os.chdir(folder)
    except OSError as error:
        raise InputError(
            f"{folder} is not on this node.", "Put the files on a shared file system."
        ) from error
    model = reload()
    return lambda files: list(model.stream(*files, **options))
