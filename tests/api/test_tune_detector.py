"""Pruning, with a clock that counts multiply-adds."""

import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import vitexport
from tests.support import dense
from vitexport import InputError
from vitexport.bundle import open_bundle
from vitexport.graph import files
from vitexport.precision.int8.sites import multiply_adds
from vitexport.stages import tuner

QUERIES = 32


class Layer(nn.Module):
    def __init__(self, strength):
        super().__init__()
        self.mix, self.strength = nn.Linear(32, 32), strength

    def forward(self, queries, tokens):
        return queries + self.strength * self.mix((queries @ tokens.mT).softmax(2) @ tokens)


class Wasteful(dense.Detector):
    """Its last two decoder layers do next to nothing, and only its even queries ever find an object."""

    def __init__(self):
        super().__init__()
        self.query_embed, self.decoder = nn.Embedding(QUERIES, 32), nn.Module()
        self.decoder.layers = nn.ModuleList(map(Layer, (1, 1e-3, 1e-3)))
        with torch.no_grad():
            nothing = self.classes.weight[-1] - self.classes.weight[:-1].mean(0)
            self.query_embed.weight *= 0.3
            self.query_embed.weight[1::2] += 40 * nothing / nothing.square().sum()
            self.classes.bias[-1] = 0

    def forward(self, images):
        tokens, queries = self.trunk(images), self.query_embed.weight[None]
        for layer in self.decoder.layers:
            queries = layer(queries, tokens)
        return {"pred_logits": self.classes(queries), "pred_boxes": self.boxes(queries).sigmoid()}


@pytest.fixture
def pruned(made_once, photos, tmp_path, monkeypatch):
    def clock(calls, _):
        pipelines = [each.func.__self__ for each in calls]
        pruned = (each.manifest.pruning for each in pipelines)
        work = [
            (it.decoder_layers or 3) * len(it.queries or range(QUERIES)) if it else 3 * QUERIES
            for it in pruned
        ]
        return [
            [own / (1 + (each.spec.precision == "int8"))] for own, each in zip(work, pipelines, strict=True)
        ]

    def tune(folder):
        module, options = Wasteful().eval(), {"size": dense.SIZE, "backend": "cpu", "candidates": False}
        report = vitexport.tune(
            module, calib=photos, output=folder, min_agreement=0.9, **options, **dense.AS_DETR
        )
        assert report.winner.pruning == str(report.bundle.manifest.pruning) and not report.winner.is_exact
        assert (len(module.decoder.layers), len(module.query_embed.weight)) == (3, QUERIES), "it is restored"

    monkeypatch.setattr(tuner, "time_interleaved", clock)
    return open_bundle(shutil.copytree(made_once("pruned", tune), tmp_path / "pruned"))


def test_what_does_nothing_is_pruned_and_the_rest_is_kept(pruned):
    pruning = pruned.manifest.pruning
    assert (pruning.scale, pruning.decoder_layers, pruning.queries) == (1, 1, tuple(range(0, QUERIES, 2)))
    less, whole = (multiply_adds(files.load(pruned.file(name))) for name in ("fp32.onnx", "unmerged.onnx"))
    assert less < 0.7 * whole
    with vitexport.load(pruned) as model:
        assert model.precision == "int8" and "pruned to 1 decoder layer, 16 of the queries" in model.how
        assert np.shape(model.run(pruned.references()[0][:1])["boxes"]) == (1, QUERIES, 4)


def test_it_is_checked_against_the_whole_model(pruned, photos):
    report = vitexport.check(pruned, data=photos)
    assert (report.reference, report.passed) == ("unmerged.onnx", True)
    assert 1e-4 < report.stages[0].noise < report.stages[1].noise, "FP32 is lossy too"
    with pytest.raises(InputError, match="already pruned"):
        vitexport.tune(pruned, prune=False)


def test_without_its_module_it_is_searched_again_from_the_whole_graph(pruned, photos):
    whole = pruned.manifest.files["unmerged.onnx"].sha256
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        options = {"backend": "cpu", "candidates": False, "min_agreement": 0.9}
        manifest = vitexport.tune(pruned, calib=photos, **options).bundle.manifest
    assert any("Pruning is left out of the search" in str(each.message) for each in notes)
    assert (manifest.pruning, manifest.files["fp32.onnx"].sha256) == (None, whole)
