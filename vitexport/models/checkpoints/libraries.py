"""Which library wrote a checkpoint. That decides its key names, LayerNorm epsilon and preprocessing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from vitexport.bundle import Preprocessing, Size
from vitexport.errors import warn
from vitexport.media.transforms import HALF, IMAGENET_MEAN, IMAGENET_STD, ByChannel, make_preprocessing
from vitexport.models.checkpoints.reading import Tensors
from vitexport.models.checkpoints.wrappers import with_keys, without_prefix
from vitexport.models.registry import ModelSpec
from vitexport.names import Interpolation

Renames = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Library:
    """Its conventions, which a checkpoint does not state."""

    name: str
    epsilon: float
    mean: ByChannel
    std: ByChannel
    interpolation: Interpolation
    crop: float | None
    """The fraction of the short side that is kept. None squashes the image."""
    antialias_positions: bool = False
    align_positions: bool = False
    gelu: Literal["none", "tanh"] = "none"
    """The approximation."""

    @property
    def has_several_recipes(self) -> bool:
        """Google's ViTs, DeiT, DINO and MAE all have the same tensors under its key names."""
        return self.name in (TIMM.name, TRANSFORMERS.name)

    def preprocessing(self, size: Size) -> Preprocessing:
        return make_preprocessing(size, self.crop, self.interpolation, self.mean, self.std)

    def resize_positions(self, table: Tensor, grid: Size) -> Tensor:
        """As this library does it. The class token's row stays as it is."""
        side = round((table.shape[1] - 1) ** 0.5)
        if grid == (side, side):
            return table
        maps = functional.interpolate(
            table[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2),
            grid,
            mode="bicubic",
            align_corners=self.align_positions,
            antialias=self.antialias_positions,
        )
        return torch.cat([table[:, :1], maps.flatten(2).transpose(1, 2)], dim=1)


_IMAGENET = IMAGENET_MEAN, IMAGENET_STD
T2T = Library("T2T-ViT", 1e-5, *_IMAGENET, "bicubic", 0.9)
CIFAR = Library("T2T-ViT", 1e-5, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010), "bilinear", None)
TIMM = Library("timm", 1e-6, HALF, HALF, "bicubic", 0.9, antialias_positions=True)
TRANSFORMERS = Library("transformers", 1e-12, HALF, HALF, "bilinear", None)
TORCHVISION = Library("torchvision", 1e-6, *_IMAGENET, "bilinear", 0.875, align_positions=True)
SCENIC = Library("scenic", 1e-6, HALF, HALF, "bilinear", 0.875, gelu="tanh")

UNUSED_POOLER = (
    "The weights have a pooler, which transformers' classifier does not use. "
    "If yours reads pooler_output, export it as file.py:callable."
)

_FROM_MMPRETRAIN = (
    (r"^backbone\.", ""),
    (r"^encoder\.", "blocks."),
    (r"\.ln(\d)\.", r".norm\1."),
    (r"ffn\.layers\.0\.0", "mlp.fc1"),
    (r"ffn\.layers\.1", "mlp.fc2"),
    (r"^head\.layers\.head", "head"),
)
# transformers has one naming on disk and another in memory.
_FROM_TRANSFORMERS = (
    (r"^(vi)?vit\.", ""),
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
_FROM_TORCHVISION = (
    (r"^conv_proj", "patch_embed.proj"),
    (r"^class_token", "cls_token"),
    (r"^encoder\.pos_embedding", "pos_embed"),
    (r"^encoder\.layers\.encoder_layer_", "blocks."),
    (r"\.ln_(\d)\.", r".norm\1."),
    (r"self_attention\.in_proj_", "attn.qkv."),
    (r"self_attention\.out_proj", "attn.proj"),
    (r"mlp\.(0|linear_1)\.", "mlp.fc1."),
    (r"mlp\.(3|linear_2)\.", "mlp.fc2."),
    (r"^encoder\.ln\.", "norm."),
    (r"^heads\.head\.", "head."),
)
# Before Linen, Flax numbered all of a block's parts in one run, so the second norm is 2.
_FROM_SCENIC = (
    (r"^embedding/", "patch_embed.proj."),
    (r"^cls_TemporalTransformer$", "temporal.cls_token"),
    (r"^cls(_SpatialTransformer)?$", "cls_token"),
    (r"^TemporalTransformer/", "temporal."),
    (r"^(Spatial)?Transformer/", ""),
    (r"posembed_input/pos_embedding", "pos_embed"),
    (r"encoderblock_(\d+)/", r"blocks.\1."),
    (r"LayerNorm_(0|space)/", "norm1."),
    (r"LayerNorm_([12]|mlp)/", "norm2."),
    (r"LayerNorm_time/", "norm_time."),
    (r"\w+Attention_time/", "attn_time."),
    (r"\w+Attention_(\d|space)/", "attn."),
    (r"\.(q)uery/|\.(k)ey/|\.(v)alue/", r".\1\2\3."),
    (r"\.out/", ".proj."),
    (r"MlpBlock(_\d)?/Dense_0/", "mlp.fc1."),
    (r"MlpBlock(_\d)?/Dense_1/", "mlp.fc2."),
    (r"encoder_norm/", "norm."),
    (r"^output_projection/", "head."),
    (r"\.(kernel|scale)$", ".weight"),
)
_LANDMARK = re.compile(r"((vi)?vit\.)?embeddings\.cls_token$|(backbone\.)?cls_token$|class_token$")


def native_to(spec: ModelSpec) -> Library:
    if spec.tokens == "patches":
        return SCENIC if spec.video else TIMM
    return T2T if spec.dataset == "imagenet" else CIFAR


def recognise(tensors: Tensors) -> tuple[Library, Tensors]:
    """The library, and the tensors under our key names."""
    tensors = _unwrapped(tensors)
    if any(key.startswith("backbone.") for key in tensors):
        tensors = _renamed(tensors, _FROM_MMPRETRAIN)
    if any(key.startswith("tokens_to_token.") for key in tensors):
        return T2T, tensors
    if "embedding/kernel" in tensors:
        return SCENIC, _from_scenic(tensors)
    if any(key.startswith(("vit.", "vivit.", "embeddings.")) for key in tensors):
        return TRANSFORMERS, _from_transformers(tensors)
    if any(key.startswith("conv_proj.") for key in tensors):
        return TORCHVISION, _renamed(tensors, _FROM_TORCHVISION)
    return TIMM, tensors


def for_model(library: Library, spec: ModelSpec) -> Library:
    """Each library's preprocessing also depends on the model, and on the size that it was trained at."""
    if library is T2T:
        return native_to(spec)
    if library is TIMM and spec.size > 224:
        return replace(library, crop=1.0)
    if library is TORCHVISION and (spec.size > 224 or spec.stride == 14):  # Only SWAG's weights are such.
        return replace(library, crop=1.0, interpolation="bicubic")
    if library is TORCHVISION and spec.name == "vit_large_patch16_224":
        return replace(library, crop=224 / 242)
    return library


def _unwrapped(tensors: Tensors) -> Tensors:
    """A training wrapper, such as a Lightning module, puts its own name before every key."""
    prefix = next((key[: found.start()] for key in tensors if (found := _LANDMARK.search(key))), "")
    return without_prefix(tensors, prefix) if prefix.endswith(".") else tensors


def _renamed(tensors: Tensors, renames: Renames) -> Tensors:
    def ours(key: str) -> str:
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        return key

    return with_keys(tensors, ours)


def _from_transformers(tensors: Tensors) -> Tensors:
    renamed = _with_fused_qkv(_renamed(tensors, _FROM_TRANSFORMERS))
    if "pooler.dense.weight" in renamed and "head.weight" in renamed:
        warn(UNUSED_POOLER)
    # Classification uses neither.
    return {key: value for key, value in renamed.items() if not re.match("pooler|embeddings.mask_token", key)}


def _from_scenic(tensors: Tensors) -> Tensors:
    """Flax keeps a kernel's inputs first and its outputs last, and gives attention's heads an axis."""
    renamed = _renamed(tensors, _FROM_SCENIC)
    for key, tensor in renamed.items():
        if key == "patch_embed.proj.weight" and tensor.ndim > 2:
            tensor = tensor.movedim((-1, -2), (0, 1))
        elif key.endswith(".bias"):
            tensor = tensor.flatten()
        elif key.endswith(".weight") and tensor.ndim > 1:
            tensor = (tensor.flatten(0, -2) if key.endswith(".proj.weight") else tensor.flatten(1)).T
        renamed[key] = tensor.contiguous()
    return _with_fused_qkv(renamed)


def _with_fused_qkv(tensors: Tensors) -> Tensors:
    for query in [key for key in tensors if re.search(r"\.attn\w*\.q\.", key)]:
        parts = [query.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in tensors and tensors[part].shape == tensors[query].shape for part in parts):
            tensors[query.replace(".q.", ".qkv.")] = torch.cat([tensors.pop(part) for part in parts])
    return tensors
