"""The four ViViTs against references that share no code with them, through every kind of weights file."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import scenic, tiny
from tests.support.graphs import assert_same, normal
from vitexport import InputError, MachineError, VitexportWarning
from vitexport.models.architectures.vivit import resize_positions
from vitexport.models.registry import MODELS

CLIPS = normal(2, 8, 3, 64, 64)
KINDS = list(tiny.VIVITS)


def from_scenic(kind, tree, folder, **options):
    (folder / "checkpoint").write_bytes(scenic.checkpoint(tree))
    return tiny.load(tiny.VIVITS[kind], folder / "checkpoint", **options)


def assert_is_the_reference(model, kind, tree, clips=CLIPS, picks=None):
    wanted = np.stack([scenic.logits(kind, tree, clip, picks) for clip in clips])
    assert np.abs(model.run(clips) - wanted).max() < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_tubelets(kind, tmp_path):
    tree = scenic.parameters(kind)
    model = from_scenic(kind, tree, tmp_path)
    assert_is_the_reference(model, kind, tree)
    preprocessing = model.preprocessing
    assert (preprocessing.frames, preprocessing.frame_stride, preprocessing.mean, preprocessing.std) == (
        8,
        2,
        (0.5,) * 3,
        (0.5,) * 3,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_sampled_frames(kind, tmp_path):
    tree = scenic.parameters(kind, tubelet=None, steps=3)
    assert_is_the_reference(from_scenic(kind, tree, tmp_path), kind, tree, picks=[2, 4, 6])


def test_half_of_many_heads_look_along_time(tmp_path, monkeypatch):
    spec = tiny.VIVITS["dot-product"]
    monkeypatch.setitem(MODELS, spec.name, replace(spec, heads=8))
    tree = scenic.parameters("dot-product", heads=8)
    assert_is_the_reference(from_scenic("dot-product", tree, tmp_path), "dot-product", tree)


@pytest.mark.parametrize("kind", ["none", "encoder"])
def test_depths_tubelet_and_frames_come_from_the_file(kind, tmp_path):
    tree = scenic.parameters(kind, depths=(2, 12), tubelet=4, steps=3)
    model = from_scenic(kind, tree, tmp_path)
    assert model.preprocessing.frames == 12
    assert_is_the_reference(model, kind, tree, normal(1, 12, 3, 64, 64))


@pytest.mark.parametrize("wrappers", [("params",), ("optimizer", "target", "params")])
def test_newer_and_older_files(wrappers, tmp_path):
    tree = scenic.parameters("none")
    (tmp_path / "checkpoint_7").write_bytes(scenic.checkpoint(tree, wrappers))
    assert_is_the_reference(tiny.load(tiny.VIVITS["none"], tmp_path / "checkpoint_7"), "none", tree)


@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_flax_file_is_refused_in_words(seed, tmp_path):
    content, random = bytearray(scenic.checkpoint(scenic.parameters("none"))), np.random.default_rng(seed)
    if seed % 2:
        del content[random.integers(1, len(content)) :]
    else:  # In an array's header.
        content[content.index(b"float32", 200) + random.integers(-8, 7)] ^= 0x55
    (tmp_path / "checkpoint").write_bytes(content)
    with pytest.raises(InputError, match="checkpoint"):
        tiny.load(tiny.VIVITS["none"], tmp_path / "checkpoint")


def test_published_weights_are_downloaded_once(mirror):
    spec, tree = tiny.VIVITS["encoder"], scenic.parameters("encoder", classes=400)
    mirror.files[spec.weights.file] = b"<html>Please log in</html>"
    with pytest.raises(MachineError, match="Cannot download"):
        tiny.load(spec)
    mirror.files[spec.weights.file] = scenic.checkpoint(tree)
    for _ in range(2):
        model = tiny.load(spec)
    assert [path for path, _ in mirror.requests] == ["/kinetics_400/encoder/checkpoint"] * 2
    assert model.weights.origin == "published"
    assert_is_the_reference(model, "encoder", tree)


@pytest.mark.parametrize("on_disk", [True, False])
def test_model_1_is_transformers_vivit(on_disk, tmp_path):
    theirs = tiny.transformers_vivit()
    theirs.save_pretrained(tmp_path)
    torch.save(theirs.state_dict(), tmp_path / "memory.pth")
    ours = tiny.load(tiny.VIVITS["none"], tmp_path / ("model.safetensors" if on_disk else "memory.pth"))
    with torch.no_grad():
        assert np.abs(ours.run(CLIPS) - theirs(torch.from_numpy(CLIPS)).logits.numpy()).max() < 1e-5


def test_positions_are_resized_without_mixing_time_and_space():
    steps = torch.arange(4.0).repeat_interleave(6)
    table = torch.cat([torch.tensor([9.0]), steps])[None, :, None]
    assert resize_positions(table, (4, 2, 3), (4, 5, 5)).flatten().tolist() == pytest.approx(
        [9, *torch.arange(4.0).repeat_interleave(25).tolist()]
    )
    assert resize_positions(table, (4, 2, 3), (2, 1, 1)).flatten().tolist() == [9, 0.5, 2.5]


@pytest.mark.parametrize("kind", KINDS)
def test_another_clip_length_and_size(kind, tmp_path):
    with pytest.warns(VitexportWarning, match="trained on 4 time steps"):
        model = from_scenic(kind, scenic.parameters(kind), tmp_path, frames=4, frame_stride=5, size=(32, 48))
    assert model.run(normal(1, 4, 3, 32, 48)).shape == (1, 10)
    assert model.preprocessing.frame_stride == 5


def test_a_clip_that_is_only_shorter_in_the_file_needs_no_option(tmp_path):
    tree = scenic.parameters("self-attention", steps=2)
    model = from_scenic("self-attention", tree, tmp_path)
    assert_same(model.run(CLIPS[:1, :4])[0], scenic.logits("self-attention", tree, CLIPS[0, :4]))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("encoder", {}, "It fits tiny_vivit_none: use that name"),
        ("dot-product", {}, "It fits tiny_vivit_none"),
        ("none", {"frames": 7}, "Use `frames` 6 or 8"),
        ("none", {"frames": 0}, "out of range"),
        ("none", {"sampled_frames": 4}, "trained on tubelets"),
    ],
)
def test_what_does_not_fit_is_refused(kind, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        from_scenic(kind, scenic.parameters("none"), tmp_path, **options)


def test_image_and_video_checkpoints_point_to_each_other(tmp_path):
    for saved, named, message in (
        (tiny.VIT, tiny.VIVITS["none"], "`init_from`"),
        (tiny.VIVITS["none"], tiny.VIT, "name a ViViT"),
    ):
        torch.save(tiny.module(saved).state_dict(), tmp_path / "best.pth")
        with pytest.raises(InputError, match=message):
            tiny.load(named, tmp_path / "best.pth")
    with pytest.raises(InputError, match="`frames` does not apply to tiny_vit"):
        tiny.load(tiny.VIT, frames=8)
