"""The built-in models, one record each. This file imports no torch, so listing them is quick."""

import difflib
from dataclasses import dataclass
from typing import Literal

from vitexport.errors import InputError

Tokens = Literal["performer", "transformer", "patches"]


@dataclass(frozen=True)
class Release:
    """A file among the T2T-ViT authors' releases."""

    file: str
    name: str = "yitu-opensource/T2T-ViT"


@dataclass(frozen=True)
class HubRepository:
    name: str
    file: str = "model.safetensors"


@dataclass(frozen=True)
class ModelSpec:
    name: str
    tokens: Tokens
    width: int
    depth: int
    heads: int
    mlp_ratio: int
    million_parameters: float
    weights: Release | HubRepository | None = None
    top1: float | None = None
    """On ImageNet, as the weights' authors publish it."""
    stride: int = 16
    """Pixels per token, along each side."""
    size: int = 224


def _t2t(
    name: str, tokens: Tokens, width: int, depth: int, ratio: int, size: float, top1: float
) -> ModelSpec:
    stem = name.replace("t2t_vit_t", "T2T_ViTt").replace("t2t_vit", "T2T_ViT")
    return ModelSpec(
        name, tokens, width, depth, width // 64, ratio, size, Release(f"{top1}_{stem}.pth.tar"), top1
    )


def _augreg(name: str, width: int, depth: int, size: float) -> ModelSpec:
    weights = HubRepository(f"timm/{name}.augreg_in21k_ft_in1k")
    return ModelSpec(name, "patches", width, depth, width // 64, 4, size, weights)


_GOOGLE_BASE = HubRepository("google/vit-base-patch16-224")

MODELS = {
    spec.name: spec
    for spec in (
        _t2t("t2t_vit_7", "performer", 256, 7, 2, 4.3, 71.7),
        _t2t("t2t_vit_10", "performer", 256, 10, 2, 5.9, 75.2),
        _t2t("t2t_vit_12", "performer", 256, 12, 2, 6.9, 76.5),
        _t2t("t2t_vit_14", "performer", 384, 14, 3, 21.5, 81.5),
        _t2t("t2t_vit_19", "performer", 448, 19, 3, 39.2, 81.9),
        _t2t("t2t_vit_24", "performer", 512, 24, 3, 64.1, 82.3),
        _t2t("t2t_vit_t_14", "transformer", 384, 14, 3, 21.5, 81.7),
        _t2t("t2t_vit_t_19", "transformer", 448, 19, 3, 39.2, 82.4),
        _t2t("t2t_vit_t_24", "transformer", 512, 24, 3, 64.1, 82.6),
        _augreg("vit_tiny_patch16_224", 192, 12, 5.7),
        _augreg("vit_small_patch16_224", 384, 12, 22.1),
        ModelSpec("vit_base_patch16_224", "patches", 768, 12, 12, 4, 86.6, _GOOGLE_BASE),
        _augreg("vit_large_patch16_224", 1024, 24, 304.3),
        ModelSpec("vit_huge_patch14_224", "patches", 1280, 32, 16, 4, 632.0, stride=14),
    )
}


def find_model(name: str) -> ModelSpec:
    if name in MODELS:
        return MODELS[name]
    plain = name.lower().replace("-", "_")
    begun = [known for known in MODELS if plain and known.startswith(plain)]
    nearest = begun[:3] or difflib.get_close_matches(plain, MODELS, n=1, cutoff=0.5)
    hint = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
    raise InputError(f"There is no model named {name!r}.", f"{hint}`vitexport models` lists them all.")
