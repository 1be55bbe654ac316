"""Whose checkpoint a file is. That decides its key names, LayerNorm epsilon and preprocessing."""

import re
from dataclasses import dataclass
from typing import Literal

import torch

from vitexport.bundle.records import Preprocessing
from vitexport.models.checkpoint import Tensors
from vitexport.models.registry import ModelSpec

Rgb = tuple[float, float, float]


@dataclass(frozen=True)
class Layout:
    epsilon: float
    mean: Rgb
    std: Rgb
    interpolation: Literal["bilinear", "bicubic"]
    crop: float | None
    """The share of the short side that is kept. None squashes the picture."""
    crop_above_224: float | None

    def preprocessing(self, size: int) -> Preprocessing:
        crop = self.crop if size <= 224 else self.crop_above_224
        return Preprocessing(
            size=(size, size),
            short_side=int(size / crop) if crop else None,
            interpolation=self.interpolation,
            mean=self.mean,
            std=self.std,
        )


_HALF = (0.5, 0.5, 0.5)
T2T = Layout(1e-5, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "bicubic", 0.9, 0.9)
TIMM = Layout(1e-6, _HALF, _HALF, "bicubic", 0.9, 1.0)
TRANSFORMERS = Layout(1e-12, _HALF, _HALF, "bilinear", None, None)

# transformers has one naming on disk and another in memory.
_FROM_TRANSFORMERS = (
    (r"^vit\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.(attention\.query|q_proj)", "attn.q"),
    (r"attention\.(attention\.key|k_proj)", "attn.k"),
    (r"attention\.(attention\.value|v_proj)", "attn.v"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"^layernorm\.", "norm."),
    (r"^classifier\.", "head."),
)


def native_layout(spec: ModelSpec) -> Layout:
    return TIMM if spec.tokens == "patches" else T2T


def recognise(tensors: Tensors) -> tuple[Layout, Tensors]:
    """The layout, and the tensors under our key names."""
    if any(key.startswith("tokens_to_token.") for key in tensors):
        return T2T, tensors
    if any(key.endswith("embeddings.cls_token") for key in tensors):
        return TRANSFORMERS, _from_transformers(tensors)
    return TIMM, tensors


def _from_transformers(tensors: Tensors) -> Tensors:
    renamed = {}
    for key, tensor in tensors.items():
        for pattern, replacement in _FROM_TRANSFORMERS:
            key = re.sub(pattern, replacement, key)
        if not key.startswith("pooler."):  # Classification does not use it.
            renamed[key] = tensor
    for query in [key for key in renamed if ".attn.q." in key]:
        parts = [query.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in renamed and renamed[part].shape == renamed[query].shape for part in parts):
            renamed[query.replace(".q.", ".qkv.")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed
