"""What `inspect` measures. tests/report has what it draws."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import vitexport
from tests.support import dense, families, tiny
from tests.support.drawing import blobs
from tests.support.graphs import Function, assert_same
from vitexport import InputError
from vitexport.report import figures, inspection_files
from vitexport.report.features import judge_channels
from vitexport.tasks.drawing import colour_of


@pytest.fixture
def look(monkeypatch, tmp_path):
    """Without the drawing."""
    monkeypatch.setattr(inspection_files, "write", lambda *_: (None, []))
    return lambda model, image=None, **options: vitexport.inspect(
        model, image=image or blobs(0), output=tmp_path, **options
    ).models[0]


def test_channels_zeroed_on_purpose_are_the_ones_marked_dead(look):
    vit, dead = tiny.module(tiny.VIT), [3, 41, 63]
    with torch.no_grad():
        vit.pos_embed[..., dead] = vit.cls_token[..., dead] = 0
        for layer in (
            vit.patch_embed.proj,
            *(each for block in vit.blocks for each in (block.attn.proj, block.mlp.fc2)),
        ):
            layer.weight[dead] = layer.bias[dead] = 0
        vit.blocks[2].mlp.fc2.bias[50] = 1000
    seen = look(vit, size=64)
    assert [(each.name, each.dead, each.extreme) for each in seen.layers] == [
        ("blocks.0", dead, []),
        ("blocks.1", dead, []),
        ("blocks.2", dead, [50]),
    ]
    shown = figures.shown_channels(seen.layers[2])
    assert len(shown) == 36 and {*dead, 50} <= set(shown)


def test_the_rule_holds_when_most_channels_are_dead():
    judged = judge_channels("", np.float32([0, 0, 0, 0, 0, 0.009, -1, 1, 1.2, 13, np.nan]).reshape(-1, 1, 1))
    assert (judged.dead, judged.extreme) == ([0, 1, 2, 3, 4, 5], [9, 10])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_maps_and_attention_are_transformers_own(attention, look):
    model = tiny.transformers_model("ViTForImageClassification", initializer_range=0.2)
    model.set_attn_implementation(attention)
    seen = look(model)
    model.set_attn_implementation("eager")
    pixels = torch.tensor(seen.picture).permute(2, 0, 1)[None] / 127.5 - 1
    with torch.no_grad():
        theirs = model(pixels, output_attentions=True, output_hidden_states=True)
    assert_same(next(iter(seen.maps.values())).reshape(64, 16).T, theirs.hidden_states[1][0, 1:].numpy())
    assert_same(
        list(seen.class_attention.values())[-1].ravel(), theirs.attentions[-1][0, :, 0, 1:].mean(0).numpy()
    )
    table = nn.functional.normalize(model.vit.embeddings.position_embeddings[0, 1:], dim=1).detach()
    assert_same(seen.position_similarity.reshape(16, 16), (table @ table.T).numpy())


def test_other_families(look):
    from timm.models import ResNet, SwinTransformer
    from timm.models.resnet import BasicBlock
    from torchvision.models import VisionTransformer

    t2t = look(tiny.T2T.name, random_weights=True, size="64x96")
    assert [each.shape for each in t2t.maps.values()] == [(64, 16, 24), (64, 4, 6), (64, 4, 6)]
    assert (t2t.layers[0].name, t2t.position_similarity.shape) == ("tokens_to_token.attention1", (4, 6, 4, 6))

    resnet = look(Function(lambda m, x: m.net(x), net=ResNet(BasicBlock, (1, 1, 1, 1))), size=64)
    assert (resnet.class_attention, resnet.position_similarity, len(resnet.layers)) == ({}, None, 5)
    assert resnet.maps["net.conv1"].min() < 0, "as it was before the ReLU that works in place"

    swin = SwinTransformer(img_size=64, embed_dim=24, depths=(1, 1), num_heads=(1, 2), window_size=4)
    seen = look(Function(lambda m, x: m.net(x), net=swin), size=64)
    assert ([each.shape for each in seen.maps.values()], seen.class_attention) == (
        [(24, 16, 16), (48, 8, 8)],
        {},
    )

    with_multihead = look(VisionTransformer(64, 16, 2, 2, 32, 32))
    assert [0.5 < each.sum() < 1 for each in with_multihead.class_attention.values()] == [True, True]


def test_merged_patches_are_those_that_look_alike(look, merging_bundle):
    seen = look(merging_bundle.path)
    assert (seen.merged.shape, len(np.unique(seen.merged)), seen.random_weights) == ((4, 4), 16 - 2 * 3, True)

    vit, halves = tiny.module(tiny.VIT), np.zeros((64, 64, 3), np.uint8)
    halves[:32] = 255
    groups = look(vit, Image.fromarray(halves), size=64, merge_tokens=4).merged
    assert len(np.unique(groups)) == 8 and not set(groups[:2].ravel()) & set(groups[2:].ravel())


def test_a_schedules_tokens_are_followed_through_its_steps(scheduled_bundle, look):
    assert np.unique(look(scheduled_bundle).merged).tolist() == list(range(1, 8))


def test_a_detectors_queries_are_no_grid_even_if_they_are_as_many_as_its_patches(look, tmp_path):
    families.saved("DetrForObjectDetection", tmp_path / "detr")
    seen = look(f"hf:{tmp_path}/detr", size="160x256")
    names = [each.name for each in seen.layers]
    assert names[-1].endswith("encoder.layers.0") and not any("decoder" in each for each in names)
    assert seen.maps[names[-1]].shape == (32, 5, 8), "and it has 40 queries"
    assert (seen.class_attention, seen.position_similarity) == ({}, None)


def test_a_detectors_answer_is_drawn_as_boxes(look):
    seen = look(dense.Detector(), size="96x144")
    left, top = map(int, re.search(r" at (\d+),(\d+)", seen.answer).groups())
    colours = {colour_of(index) for index in range(3)}
    assert colours & set(map(tuple, seen.drawn[top : top + 2, left : left + 2].reshape(-1, 3).tolist()))


def test_tokens_after_the_patches_are_left_out(look):
    model = tiny.transformers_model("YolosForObjectDetection", image_size=[64, 96], num_detection_tokens=8)
    seen = look(model, size="64x96")
    pixels = torch.tensor(seen.picture).permute(2, 0, 1)[None] / 127.5 - 1
    with torch.no_grad():
        tokens = model(pixels, output_hidden_states=True).hidden_states[1][0, 1:25]
    assert_same(next(iter(seen.maps.values())).reshape(64, 24).T, tokens.numpy())
    assert seen.position_similarity.shape == (4, 6, 4, 6)


def test_tokens_are_drawn_where_they_came_from_in_whatever_order_they_are(look):
    def forward(m, images):
        """Patches without a convolution, column by column, with five other tokens among them."""
        patches = images.reshape(-1, 3, 2, 32, 4, 16).permute(0, 4, 2, 1, 3, 5).flatten(3).flatten(1, 2)
        tokens = torch.cat([patches[:, :3], torch.zeros(len(images), 5, 1536), patches[:, 3:]], 1)
        return m.layer(tokens).mean(1)

    layer, image = nn.Linear(1536, 4), np.zeros((64, 64, 3), np.uint8)
    nn.init.ones_(layer.weight)
    image[32:, 16:32] = 255
    (maps,) = look(Function(forward, layer=layer), Image.fromarray(image), size=64).maps.values()
    assert maps.shape == (4, 2, 4) and np.unravel_index(maps[0].argmax(), (2, 4)) == (1, 1)


def test_what_is_refused(look, vit_bundle, tmp_path):
    with pytest.raises(InputError, match="takes clips"):
        look("tiny_vivit_none", random_weights=True)
    with pytest.raises(InputError, match="bundle"):
        look("exports/absent")
    with pytest.raises(InputError, match="is a folder"):
        look(vit_bundle.path, tmp_path)
    with pytest.raises(InputError, match="its own weights"):
        look(vit_bundle.path, size=32)
    for name in ("features.png", "index.html"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(InputError, match="would be lost"):
            look(vit_bundle.path)


@pytest.mark.real_weights
def test_vit_bs_positions_are_like_their_own_row_and_column(look, record_property):
    cosines = look("vit_base_patch16_224").position_similarity
    margins = []
    for row, column in np.ndindex(14, 14):
        tile, in_line = cosines[row, column], np.zeros((14, 14), bool)
        in_line[row], in_line[:, column] = True, True
        assert np.unravel_index(tile.argmax(), tile.shape) == (row, column)
        own_row, own_column = np.delete(tile[row], column), np.delete(tile[:, column], row)
        margins.append(min(own_row.mean(), own_column.mean()) - tile[~in_line].mean())
    record_property("figures", f"least margin {min(margins):.2f}")
    assert min(margins) > 0
