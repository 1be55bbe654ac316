"""Each preprocessing gives what its source library's own transform gives, on stripes that show any slip."""

import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given, settings, strategies as st
from PIL import Image
from torchvision.models import ViT_B_16_Weights, ViT_L_16_Weights
from torchvision.transforms import v2

from tests.support.drawing import difference
from vitexport import InputError
from vitexport.bundle import Training
from vitexport.media.matching import ROUNDING, SHAPES, match_transform
from vitexport.media.preprocess import preprocess
from vitexport.media.transforms import Overrides, resized
from vitexport.models.checkpoints import libraries
from vitexport.models.registry import MODELS
from vitexport.models.sources import from_timm
from vitexport.models.sources.transformers_processors import match_of, transform_of

STRIPES = [
    Image.fromarray((np.indices((height, width, 3)).sum(axis=0) % 3 * 127).astype(np.uint8))
    for width, height in ((767, 575), (343, 256), (99, 170))
]


def assert_matches(preprocessing, transform):
    for image in STRIPES:
        assert difference(preprocess(image, preprocessing), transform(image)).max() < 1e-4


def test_every_recipe_that_timm_publishes():
    recipes = {}
    for name in timm.list_pretrained():
        own = timm.get_pretrained_cfg(name).to_dict()
        geometry = (own[key] for key in ("input_size", "crop_pct", "crop_mode", "interpolation"))
        recipes[tuple(geometry)] = recipes[str((own["mean"], own["std"]))] = own
    assert len(recipes) > 100
    for own in recipes.values():
        ours = from_timm._settings(own, Training(), own["input_size"][1:])
        assert from_timm._upstream(ours).is_matched == (own["crop_mode"] != "border")
        if own["crop_mode"] != "border":
            theirs = timm.data.create_transform(**timm.data.resolve_data_config({}, own))
            assert (
                difference(preprocess(STRIPES[1], from_timm._preprocessing(ours)), theirs(STRIPES[1])).max()
                < 1e-4
            )


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnet50.a1_in1k", None),
        ("resnet50.a1_in1k", (224, 320)),
        ("vit_base_patch16_384", None),
        ("mobilevit_xxs", (160, 160)),
        ("convnext_base.fb_in22k_ft_in1k_384", None),
        ("volo_d1_224", None),
    ],
)
def test_timm_on_every_shape_and_at_other_sizes(name, size):
    own = timm.get_pretrained_cfg(name).to_dict()
    size = size or own["input_size"][1:]
    theirs = timm.data.create_transform(**timm.data.resolve_data_config({"input_size": (3, *size)}, own))
    assert_matches(from_timm._preprocessing(from_timm._settings(own, Training(), size)), theirs)


@pytest.mark.parametrize(
    ("name", "size", "weights"),
    [
        ("vit_base_patch16_224", 224, ViT_B_16_Weights.IMAGENET1K_V1),
        ("vit_large_patch16_224", 224, ViT_L_16_Weights.IMAGENET1K_V1),
        ("vit_base_patch16_224", 384, ViT_B_16_Weights.IMAGENET1K_SWAG_E2E_V1),
    ],
)
def test_torchvision(name, size, weights):
    spec = type(MODELS[name])(**vars(MODELS[name]) | {"size": size})
    assert_matches(
        libraries.for_model(libraries.TORCHVISION, spec).preprocessing((size, size)), weights.transforms()
    )


SQUARE = {"size": {"height": 96, "width": 96}}
BOXED = {"pad_size": {"height": 96, "width": 96}, "do_pad": True}


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("ViT", {}, "bilinear resize to 224, mean"),
        ("DeiT", {}, "to 256, centre crop to 224"),
        ("CLIP", {}, "short side to 224"),
        ("Siglip", {}, "bicubic resize to 224, mean"),
        ("Levit", {}, "short side to 256"),
        ("ConvNext", {"size": {"shortest_edge": 224}}, "short side to 256"),
        ("PoolFormer", {}, "short side to 248"),
        ("MobileViT", {"size": {"shortest_edge": 288}}, "short side to 288"),
        ("Detr", {"size": {"max_height": 96, "max_width": 96}, **BOXED}, "corner of a mean-coloured"),
        ("Sam", {"size": {"longest_edge": 96}, **BOXED}, "corner of a mean-coloured"),
        ("Owlv2", SQUARE, "padding to a square, bilinear resize to 96 after a blur"),
        ("ZoeDepth", SQUARE | {"keep_aspect_ratio": False}, "mirrored margin"),
        ("DepthPro", SQUARE, "without antialiasing"),
    ],
)
def test_transformers(family, options, words):
    name = f"{family}ImageProcessor"
    processor = (getattr(transformers, f"{name}Pil", None) or getattr(transformers, name))(**options)
    match = match_of(processor, 3)
    assert (match.bgr, match.error < 0.01) == (family == "MobileViT", True)
    assert words in str(match.preprocessing)
    limit = 1e-4 if match.preprocessing.antialias == "pillow" else 1e-3  # The others resize in floats.
    for image in STRIPES:
        wanted = transform_of(processor, bgr=match.bgr)(image)
        assert difference(preprocess(image, match.preprocessing), wanted).max() < limit


def test_a_processor_that_keeps_proportions_gets_its_own_size_for_each_shape():
    detr = transformers.DetrImageProcessorPil(size={"shortest_edge": 96, "longest_edge": 160})
    assert match_of(detr, 3).sizes == ((96, 128), (144, 96), (90, 160), (96, 96))
    assert match_of(transformers.DPTImageProcessorPil(do_resize=False), 3).sizes == ()
    proportions = np.geomspace(9 / 16, 16 / 9, 200)[:, None] / [height / width for height, width in SHAPES]
    assert np.maximum(proportions, 1 / proportions).min(axis=1).max() < 1.23


@settings(max_examples=8)
@given(
    st.integers(24, 150),
    st.integers(0, 30),
    st.sampled_from(["short side", "squash"]),
    st.sampled_from([v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC]),
    st.booleans(),
)
def test_any_resize_and_crop_of_torchvision_is_found(side, more, how, kind, antialias):
    resize = v2.Resize(side + more if how == "short side" else (side + more,) * 2, kind, antialias=antialias)
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps = [resize, v2.CenterCrop(side), *floats] if antialias else [*floats, resize, v2.CenterCrop(side)]
    transform = v2.Compose([*steps, v2.Normalize((0.1, 0.5, 0.9), (0.3, 0.2, 0.6))])
    match = match_transform(lambda image: transform(image).numpy())
    assert difference(preprocess(STRIPES[0], match.preprocessing), transform(STRIPES[0])).max() < 1e-2


def test_a_transform_that_we_lack_is_not_passed_off_as_matched():
    def turned(image):
        return np.asarray(image.rotate(10).resize((64, 64)), np.float32).transpose(2, 0, 1) / 255

    assert match_transform(turned).error > 2 * ROUNDING


def test_another_size_keeps_the_same_fraction():
    preprocessing = libraries.TORCHVISION.preprocessing((224, 224))
    assert resized(preprocessing, (448, 448)).short_side == 512
    assert resized(preprocessing, (224, 336)).cover == (256, 384)


def test_overrides():
    preprocessing = libraries.T2T.preprocessing((224, 224))
    assert str(Overrides.parse("0.5", [1, 2, 0.5], "0.875", "bilinear").apply(preprocessing)) == (
        "bilinear resize of the short side to 256, centre crop to 224, mean 0.5,0.5,0.5, std 1,2,0.5"
    )
    assert str(Overrides.parse(0, "(1, 1, 1)", "squash", None).apply(preprocessing)) == (
        "bicubic resize to 224, mean 0,0,0, std 1,1,1"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": "123.7,116.3,103.5"}, "divide figures"),
        ({"mean": "nan"}, "not one number"),
        ({"std": 0}, "not between"),
        ({"std": "1," * 17}, "one for each channel"),
        ({"crop": "224"}, "not a fraction"),
        ({"interpolation": "area"}, "Choose from"),
    ],
)
def test_wrong_overrides(options, message):
    with pytest.raises(InputError, match=message):
        Overrides.parse(**dict.fromkeys(("mean", "std", "crop", "interpolation")) | options)
