"""One pass over the calibration pictures, in memory that does not grow with their number."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.bundle.reading import Floats
from vitexport.errors import GateError
from vitexport.precision.session import exposing, open_session
from vitexport.precision.sites import Site

SAMPLE_ROWS = 1536
_FEWEST_ROWS_A_PICTURE = 12


class Statistics:
    """Each channel's range over every token, and a sample of whole tokens to measure errors on."""

    def __init__(self, channels: int) -> None:
        self.low = np.full(channels, np.inf, np.float32)
        self.high = np.full(channels, -np.inf, np.float32)
        self._rows = np.empty((SAMPLE_ROWS, channels), np.float32)
        self._counts = np.empty(SAMPLE_ROWS, np.float32)
        self._filled = 0

    @property
    def rows(self) -> Floats:
        return self._rows[: self._filled]

    @property
    def shares(self) -> Floats:
        """The share of all tokens that each sampled row stands for."""
        counts = self._counts[: self._filled]
        return counts / counts.sum()

    def observe(self, tokens: Floats, quota: int, random: np.random.Generator) -> None:
        self.low = np.minimum(self.low, tokens.min(axis=0))
        self.high = np.maximum(self.high, tokens.max(axis=0))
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


def collect(model: ir.Model, sites: Mapping[str, Site], batches: progress.Counted[Floats]) -> dict[str, Statistics]:
    tensors = [str(site.input.name) for site in sites.values()]
    session = open_session(exposing(model, tensors))
    statistics = {name: Statistics(site.channels) for name, site in sites.items()}
    quota = max(SAMPLE_ROWS // len(batches), _FEWEST_ROWS_A_PICTURE)
    random = np.random.default_rng(0)
    for batch in progress.track(batches, "Calibrating"):
        for (name, site), values in zip(sites.items(), session.run(tensors, {"input": batch}), strict=True):
            statistics[name].observe(values.reshape(-1, site.channels), quota, random)
    for name, found in statistics.items():
        if not np.isfinite(found.high - found.low).all():
            raise GateError(f"The input of {name} is NaN or infinite on a calibration picture.", "Check the weights.")
    return statistics
