"""One pass over the calibration images, in memory that does not grow with their number.

The images come in two splits, so that scales made from the first can be tried on the second. Tried on
the images that set its range, a scale never clips, and the tightest one always looks best.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.bundle import Floats, Tensors
from vitexport.errors import GateError
from vitexport.precision.int8.sites import Site
from vitexport.precision.session import exposing, open_session

Splits = tuple[progress.Counted[Tensors], progress.Counted[Tensors]]

SAMPLE_ROWS = 1536
_FEWEST_ROWS_AN_IMAGE = 16


@dataclass(frozen=True)
class Extent:
    """Each channel's lowest and highest value."""

    low: Floats = field(default_factory=lambda: np.array(np.inf, np.float32))
    high: Floats = field(default_factory=lambda: np.array(-np.inf, np.float32))

    def including(self, tokens: Floats) -> "Extent":
        return Extent(np.minimum(self.low, tokens.min(axis=0)), np.maximum(self.high, tokens.max(axis=0)))


class Statistics:
    def __init__(self, site: Site) -> None:
        self.extent = self.first_split = Extent()
        self.outputs = [Extent() for _ in site.convolutions]
        self._rows = np.empty((SAMPLE_ROWS, site.channels), np.float32)
        self._counts = np.empty(SAMPLE_ROWS, np.float32)
        self._filled = 0

    @property
    def rows(self) -> Floats:
        """A sample of the second split's tokens."""
        return self._rows[: self._filled]

    @property
    def fractions(self) -> Floats:
        """The fraction of all tokens that each sampled row stands for."""
        counts = self._counts[: self._filled]
        return counts / counts.sum()

    def sample(self, tokens: Floats, quota: int, random: np.random.Generator) -> None:
        quota = min(quota, len(tokens))
        if self._filled + quota > SAMPLE_ROWS:
            return
        # A few tokens hold the extremes, and a plain random sample would miss what clipping does to them.
        by_peak = np.argsort(-np.abs(tokens).max(axis=1), kind="stable")
        extreme = quota // 4
        ordinary = random.choice(by_peak[extreme:], quota - extreme, replace=False)
        taken = slice(self._filled, self._filled + quota)
        self._rows[taken] = tokens[np.concatenate([by_peak[:extreme], ordinary])]
        self._counts[taken] = [1] * extreme + [(len(tokens) - extreme) / len(ordinary)] * len(ordinary)
        self._filled += quota


def collect(model: ir.Model, sites: Mapping[str, Site], splits: Splits) -> dict[str, Statistics]:
    exposed = ((site.input, *(each.activated for each in site.convolutions)) for site in sites.values())
    tensors = list(dict.fromkeys(str(value.name) for values in exposed for value in values))
    session = open_session(exposing(model, tensors))
    statistics = {name: Statistics(site) for name, site in sites.items()}
    first, second = splits
    quota = max(SAMPLE_ROWS // len(second), _FEWEST_ROWS_AN_IMAGE)
    random = np.random.default_rng(0)
    with progress.task("Calibrating") as update:
        for done, batch in enumerate(chain(first, second)):
            update(done, len(first) + len(second))
            values = dict(zip(tensors, session.run(tensors, batch), strict=True))
            for site, found in zip(sites.values(), statistics.values(), strict=True):
                maps = (site.channels_last(values[str(each.activated.name)]) for each in site.convolutions)
                outputs = (each.reshape(-1, each.shape[-1]) for each in maps)
                found.outputs = list(map(Extent.including, found.outputs, outputs))
                tokens = site.channels_last(values[str(site.input.name)]).reshape(-1, site.channels)
                found.extent = found.extent.including(tokens)
                if done < len(first):
                    found.first_split = found.extent
                else:
                    found.sample(tokens, quota, random)
    for name, found in statistics.items():
        if not np.isfinite(found.extent.high - found.extent.low).all():
            raise GateError(
                f"The input of {name} is NaN or infinite on a calibration image.", "Check the weights."
            )
    return statistics
