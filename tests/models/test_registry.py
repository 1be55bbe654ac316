import pytest
import torch

from tests.support import tiny
from vitexport import InputError
from vitexport.models import class_names
from vitexport.models.registry import MODELS, find_model

STORED_VALUES = {
    "t2t_vit_7": 4_310_222,
    "t2t_vit_10": 5_889_230,
    "t2t_vit_12": 6_941_902,
    "t2t_vit_14": 21_545_550,
    "t2t_vit_19": 39_177_422,
    "t2t_vit_24": 64_105_934,
    "t2t_vit_t_14": 21_541_070,
    "t2t_vit_t_19": 39_172_942,
    "t2t_vit_t_24": 64_101_454,
    "t2t_vit_14_384": 21_691_470,
    "t2t_vit_14_cifar10": 21_545_550 - 990 * 385,
    "t2t_vit_14_cifar100": 21_545_550 - 900 * 385,
    "t2t_vit_19_cifar10": 39_177_422 - 990 * 449,
    "t2t_vit_19_cifar100": 39_177_422 - 900 * 449,
    "t2t_vit_c_14": 21_545_550 - 169_958 + 46_400,  # Two convolutions in place of the performers.
    "t2t_vit_14_resnext": 21_545_550,
    "t2t_vit_14_wide": 25_156_302,
    "t2t_vit_14_se": 21_803_598,
    "t2t_vit_16_ghost": 16_253_262,
    "t2t_vit_dense": 23_647_062,
    "vit_tiny_patch16_224": 5_717_416,
    "vit_small_patch16_224": 22_050_664,
    "vit_base_patch16_224": 86_567_656,
    "vit_large_patch16_224": 304_326_632,
    "vit_huge_patch14_224": 632_045_800,
    "vivit_b_16x2": 88_954_000,
    "vivit_b_16x2_fe": 115_062_928,
    "vivit_b_16x2_fsa": 117_319_312,
    "vivit_b_16x2_fdp": 88_952_464,
    # The papers give none for L. A block has 12,596,224 values, and one more attention 4,200,448.
    "vivit_l_16x2": (_LARGE := 24 * 12_596_224 + 1537 * 1024 + 2048 + 1025 * 400) + 3138 * 1024,
    "vivit_l_16x2_fe": _LARGE + 198 * 1024 + 4 * 12_596_224 + 20 * 1024,
    "vivit_l_16x2_fsa": _LARGE + 3136 * 1024 + 24 * 4_200_448,
    "vivit_l_16x2_fdp": _LARGE + 3136 * 1024,
}


@pytest.mark.parametrize("name", list(MODELS))
def test_sizes_are_the_published_ones(name):
    with torch.device("meta"):
        tensors = tiny.module(MODELS[name], MODELS[name].classes).state_dict()
    assert sum(tensor.numel() for tensor in tensors.values()) == STORED_VALUES[name]
    assert MODELS[name].million_parameters == round(STORED_VALUES[name] / 1e6, 1)


def test_release_files():
    assert MODELS["t2t_vit_14"].weights.file == "81.5_T2T_ViT_14.pth.tar"
    assert MODELS["t2t_vit_t_24"].weights.file == "82.6_T2T_ViTt_24.pth.tar"
    assert MODELS["t2t_vit_14_384"].weights.file == "83.3_T2T_ViT_14.pth.tar"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("t2t_vit14", "t2t_vit_14"),
        ("T2T-ViT-7", "t2t_vit_7"),
        ("vit_base", "vit_base_patch16_224"),
        ("vit_bse_patch16", "vit_base_patch16_224"),
    ],
)
def test_a_wrong_name_suggests_the_nearest(typed, meant):
    with pytest.raises(InputError, match=rf"Did you mean {meant}\?"):
        find_model(typed)


def test_imagenet_classes():
    ids, labels = class_names.of("imagenet").ids, class_names.of("imagenet").names
    assert len(set(ids)) == len(labels) == 1000
    assert (ids[207], labels[207]) == ("n02099601", "golden retriever")
