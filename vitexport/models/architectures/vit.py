"""ViT (Dosovitskiy et al. 2021, arXiv:2010.11929), whose encoder the other families share.

Attribute names are the keys of timm's checkpoints.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitexport.models.registry import ModelSpec


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qkv_bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(q, k, v)
        return self.proj(attended.transpose(1, 2).reshape(batch, tokens, width))


class Block(nn.Module):
    def __init__(self, width: int, epsilon: float, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, epsilon)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width, epsilon)
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def plain_block(spec: ModelSpec, width: int, epsilon: float, *, qkv_bias: bool) -> Block:
    return Block(width, epsilon, Attention(width, spec.heads, qkv_bias), Mlp(width, spec.mlp_ratio * width))


def set_gelu(model: nn.Module, form: str) -> None:
    """`form` is "none" for the exact function, or "tanh". Weights need the one that trained them."""
    for module in model.modules():
        if isinstance(module, nn.GELU):
            module.approximate = form


class Encoder(nn.Module):
    """From tokens to one vector: the class token's, or without one the mean of all.

    A family adds the step from pixels to tokens, and the head.
    """

    head: nn.Module

    def __init__(
        self, width: int, tokens: int, blocks: Sequence[nn.Module], norm: nn.Module, class_token: bool = True
    ) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width)) if class_token else None
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, tokens + class_token, width))
        self.blocks = nn.Sequential(*blocks)
        self.norm = norm

    def encode(self, tokens: Tensor) -> Tensor:
        if self.cls_token is None:
            return self.norm(self.blocks(tokens + self.pos_embed)).mean(dim=1)
        tokens = torch.cat([self.cls_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        return self.norm(self.blocks(tokens + self.pos_embed))[:, 0]


class PatchEmbedding(nn.Module):
    def __init__(self, width: int, patch: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, patch, stride=patch)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


class ViT(Encoder):
    def __init__(self, spec: ModelSpec, classes: int, epsilon: float) -> None:
        blocks = [plain_block(spec, spec.width, epsilon, qkv_bias=True) for _ in range(spec.depth)]
        super().__init__(spec.width, spec.patches, blocks, nn.LayerNorm(spec.width, epsilon))
        self.head = nn.Linear(spec.width, classes)
        self.patch_embed = PatchEmbedding(spec.width, spec.stride)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encode(self.patch_embed(images)))
