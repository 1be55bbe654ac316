"""The INT8 recipe, in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import onnx_ir as ir

from vitexport import progress
from vitexport.errors import InputError
from vitexport.precision.grid import Grid, search_grid
from vitexport.precision.sensitivity import measure_harm
from vitexport.precision.sites import find_sites
from vitexport.precision.statistics import Halves, collect

_PICTURES_FOR_RANKING = 10


@dataclass(frozen=True)
class Candidate:
    grids: dict[str, Grid]
    float_layers: list[str]
    integer_share: float
    """Of the multiply-adds that could be INT8."""


def candidates(model: ir.Model, halves: Halves) -> Iterator[Candidate]:
    """First every linear layer in INT8, then more and more of the most harmful ones back in float."""
    sites = find_sites(model)
    if not sites:
        raise InputError("This model has no linear layers that INT8 would speed up.", "Use FP16.")
    statistics = collect(model, sites, halves)
    grids, trial_grids = {}, {}
    for name, site in progress.track(sites.items(), "Choosing scales"):
        grids[name], trial_grids[name] = search_grid(statistics.pop(name), site.weight, site.one_sided)
    yield Candidate(grids, [], 1.0)

    harm = measure_harm(model, sites, trial_grids, list(islice(halves[1], _PICTURES_FOR_RANKING)))
    ranked = sorted(sites, key=lambda name: -harm[name] / sites[name].multiply_adds)
    total = sum(site.multiply_adds for site in sites.values())
    count = 0
    while count < len(sites) - 1:
        # One at a time at first, then in longer steps, so that a hopeless budget fails soon.
        count = min(count + 1 + count // 4, len(sites) - 1)
        kept = {name: grid for name, grid in grids.items() if name not in ranked[:count]}
        yield Candidate(kept, ranked[:count], sum(sites[name].multiply_adds for name in kept) / total)
