"""Each preprocessing gives what its source library's own transform gives, on stripes that show any slip."""

import numpy as np
import pytest
import timm
import transformers
from PIL import Image
from torchvision.models import ViT_B_16_Weights, ViT_L_16_Weights

from tests.support.drawing import difference
from vitexport import InputError
from vitexport.media.preprocess import preprocess
from vitexport.media.transforms import Overrides, match_transform, resized
from vitexport.models.checkpoints import libraries
from vitexport.models.registry import MODELS
from vitexport.models.sources import from_timm

STRIPES = [
    Image.fromarray((np.indices((height, width, 3)).sum(axis=0) % 3 * 127).astype(np.uint8))
    for width, height in ((767, 575), (343, 256), (99, 170))
]


def assert_matches(preprocessing, transform):
    for image in STRIPES:
        assert difference(preprocess(image, preprocessing), transform(image)).max() < 1e-4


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
def test_timm(name, size):
    module = type("Module", (), {"pretrained_cfg": timm.get_pretrained_cfg(name).to_dict()})
    settings = timm.data.resolve_model_data_config(module, {"input_size": size and (3, *size)})
    assert_matches(from_timm._preprocessing(module, size), timm.data.create_transform(**settings))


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


@pytest.mark.parametrize("family", ["ViT", "DeiT", "CLIP", "Siglip", "ConvNext", "Levit", "MobileViT"])
def test_transformers(family):
    sized = {"MobileViT": {"size": {"shortest_edge": 288}}, "ConvNext": {"size": {"shortest_edge": 224}}}
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**sized.get(family, {}))

    def transform(image):
        return processor(image, return_tensors="np")["pixel_values"][0]

    match = match_transform(transform, (224, 256, 288))
    assert (match.bgr, match.error < 0.01) == (family == "MobileViT", True)
    assert_matches(match.preprocessing, lambda image: transform(image)[:: -1 if match.bgr else 1])


def test_a_transform_that_we_lack_is_not_passed_off_as_matched():
    def letterbox(image):
        return np.asarray(image.rotate(10).resize((64, 64)), np.float32).transpose(2, 0, 1) / 255

    assert match_transform(letterbox, [64]).error > 1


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
