"""Shallow copies of the built-in image models, through every stage. scripts/architectures does them whole."""

from dataclasses import replace

import pytest

import vitexport
from tests.support.plans import assert_sound_plans
from vitexport.models.registry import MODELS


def shallow(spec):
    """Two blocks, so that one sees every token. The image is just large enough for INT8.

    Past ViT-B's width, four heads of the model's own size stand for all.
    """
    if spec.width > 768:
        spec = replace(spec, width=4 * spec.width // spec.heads, heads=4)
    stages = (1, 1) if spec.stages else ()
    return replace(
        spec,
        name="",
        depth=2,
        stages=stages,
        size=4 * spec.stride,
        weights=None,
        top1=None,
        dataset="imagenet",
        million_parameters=0,
    )


# Models that differ only in depth, size, classes or weights have the same shallow copy.
COPIES = {shallow(spec): name for name, spec in reversed(MODELS.items()) if not spec.video}
ALWAYS = ("t2t_vit_t_14", "vit_tiny_patch16_224")
"""With the performer of test_installed.py, the hardest ways to make tokens. The rest need --full-size."""


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(spec, id=name, marks=[pytest.mark.full_size] * (name not in ALWAYS))
        for spec, name in COPIES.items()
    ],
)
def test_it_exports_converts_and_builds(spec, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setitem(MODELS, "copy", replace(spec, name="copy"))
    bundle = vitexport.export("copy", output=tmp_path, random_weights=True, fp16=True, int8=True)
    assert (bundle.manifest.classes, bundle.manifest.not_in_tensorrt) == (spec.classes, ())
    assert len(bundle.manifest.quantization.int8_layers) >= 4
    assert vitexport.check(bundle, precision="int8", backend="openvino", threads=1).passed
    assert_sound_plans(COPIES[spec], bundle)


@pytest.mark.full_size
def test_the_whole_t2t_vit_14s_plans(tmp_path):
    bundle = vitexport.export("t2t_vit_14", output=tmp_path, random_weights=True, fp16=True, int8=True)
    assert_sound_plans("whole T2T-ViT-14", bundle)
