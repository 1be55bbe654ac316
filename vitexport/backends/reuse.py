"""Token reuse at run time: for each frame of one video or camera, as little of the model as will do."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from vitexport.backends.runner import Closable, Feeds, Runner
from vitexport.bundle import Array, Bundle, Floats, Reuse
from vitexport.media.changes import change
from vitexport.names import PATCHES

MOST_FRAMES, MOST_SECONDS = 60, 2.0
"""After either, the whole model runs. A kept token has not seen what has changed around it since."""
_REACH, _FROM_AFAR, _OWN_CHANGE = 1.5, 0.05, 2.0
"""Staleness: a change counts 1 beside a patch, fades over so many patches, and counts so much anywhere.
A patch's own change counts so much at the threshold."""


@dataclass(frozen=True)
class ReuseGraphs(Closable):
    """They serve any number of videos and cameras, each with a `TokenCache` of its own."""

    settings: Reuse
    runners: Sequence[Runner]
    """Of `settings.graphs`."""

    def close(self) -> None:
        for runner in self.runners:
            runner.close()


def open_reuse(bundle: Bundle, plain: Runner) -> ReuseGraphs | None:
    """Those of the file that `plain` runs, on the same back end. None where it was not gated with any."""
    if (settings := bundle.manifest.reuse.get(plain.source)) is None:
        return None
    with ExitStack() as cleanup:
        opened = (type(plain).open(bundle, each, plain.spec) for each in settings.graphs(plain.graph))
        runners = list(map(cleanup.enter_context, opened))
        cleanup.pop_all()
    return ReuseGraphs(settings, runners)


class TokenCache:
    def __init__(self, graphs: ReuseGraphs, plain: Runner) -> None:
        self.settings, self._runners = graphs.settings, graphs.runners or [plain]
        self._cells: Floats | None = None
        """Each patch as it was when it was last computed, so that a slow drift adds up."""
        self._staleness = np.zeros(())
        """For each patch, how much has changed around it since then."""
        self._outputs: Feeds = {}
        self._frames, self._since = 0, 0.0
        self.work = 1.0
        """The fraction of the last frame's patches that were computed."""

    def infer(self, feeds: Feeds, cells: Floats, time: float) -> Feeds:
        """`cells` are the input's, by patch. `time` is in seconds, or NaN."""
        known, self._cells = self._cells, None  # A run that fails may leave the state half written.
        self._frames += 1
        is_old = self._frames >= MOST_FRAMES or abs(time - self._since) >= MOST_SECONDS
        if known is None or is_old or not self._update(feeds, cells, known):
            self._outputs = {}  # Its memory can then be used again.
            self._outputs = self._runners[-1].infer(feeds)
            known, self._staleness = cells.copy(), np.zeros(cells.shape[:2])
            self.work, self._frames, self._since = 1.0, 0, time
        self._cells = known
        return self._outputs

    def _update(self, feeds: Feeds, cells: Floats, known: Floats) -> bool:
        """False if too much has changed for any graph but the whole one."""
        settings, self.work = self.settings, 0.0
        changes = change(cells, known) / settings.threshold
        changed = ~(changes <= 1)  # NaN is a change.
        if not changed.any():
            return True
        if (place := bisect_left(settings.patches, settings.margin * changed.sum())) == len(settings.patches):
            return False
        # Most of the error is in kept tokens that have not seen a change nearby, so those come next.
        rows, columns = map(_nearness, changed.shape)
        self._staleness += rows @ changed @ columns + _FROM_AFAR * changed.sum()
        urgency = np.where(changed, np.inf, self._staleness + _OWN_CHANGE * changes)
        chosen = np.sort(np.argsort(-urgency, axis=None, kind="stable")[: settings.patches[place]])
        self._outputs = update(self._runners[place], feeds, chosen, self._outputs)
        places = np.unravel_index(chosen, changed.shape)
        known[places], self._staleness[places], self.work = cells[places], 0, len(chosen) / changed.size
        return True


def update(runner: Runner, feeds: Feeds, patches: Array, earlier: Feeds) -> dict[str, Any]:
    """It computes those patches. The state among the `earlier` outputs is used up."""
    state = {each.updates: earlier[each.name] for each in runner.graph.outputs if each.updates}
    return runner.infer({**feeds, PATCHES: patches[None], **state})


@cache
def _nearness(count: int) -> Array:
    """Between each two of so many patches in a line."""
    return np.exp(-0.5 * np.square(np.subtract.outer(*[np.arange(count)] * 2) / _REACH))
