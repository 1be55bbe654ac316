"""ViViT (Arnab et al. 2021, arXiv:2103.15691) in its four forms, with the ViT's key names where they apply.

A clip is (batch, frames, 3, height, width), and its tokens are in the order of time, row and column.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitexport.models.architectures.vit import Attention, Block, Encoder, Mlp, plain_block
from vitexport.models.registry import ModelSpec, Video


class TubeletEmbedding(nn.Module):
    def __init__(self, spec: ModelSpec, video: Video) -> None:
        super().__init__()
        tubelet = video.tubelet, spec.stride, spec.stride
        self.proj = nn.Conv3d(3, spec.width, tubelet, stride=tubelet)

    def forward(self, clips: Tensor) -> Tensor:
        return self.proj(clips.transpose(1, 2)).flatten(2).transpose(1, 2)


class FrameEmbedding(nn.Module):
    """Uniform frame sampling, with scenic's choice of frames."""

    def __init__(self, spec: ModelSpec, video: Video) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, spec.width, spec.stride, stride=spec.stride)
        picks = [round(step * video.frames / (video.steps + 1)) for step in range(1, video.steps + 1)]
        self.picks = picks if video.steps < video.frames else None

    def forward(self, clips: Tensor) -> Tensor:
        frames = clips if self.picks is None else clips.index_select(1, torch.tensor(self.picks))
        tokens = self.proj(frames.flatten(0, 1)).flatten(2).transpose(1, 2)
        return tokens.reshape(clips.shape[0], -1, tokens.shape[-1])


def _by_step(x: Tensor, steps: int) -> Tensor:
    """A sequence for each time step."""
    return x.unflatten(1, (steps, -1)).flatten(0, 1)


def _by_place(x: Tensor, steps: int) -> Tensor:
    """A sequence for each place in the image."""
    return x.unflatten(1, (steps, -1)).transpose(1, 2).flatten(0, 1)


def _from_places(x: Tensor, batch: int) -> Tensor:
    return x.unflatten(0, (batch, -1)).transpose(1, 2).flatten(1, 2)


class SpaceThenTimeBlock(Block):
    """Model 3: one attention within each time step, then another along time."""

    def __init__(self, spec: ModelSpec, epsilon: float, steps: int) -> None:
        width, hidden = spec.width, spec.mlp_ratio * spec.width
        super().__init__(width, epsilon, Attention(width, spec.heads, True), Mlp(width, hidden))
        self.steps = steps
        self.norm_time = nn.LayerNorm(width, epsilon)
        self.attn_time = Attention(width, spec.heads, True)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(_by_step(self.norm1(x), self.steps)).reshape(x.shape)
        x = x + _from_places(self.attn_time(_by_place(self.norm_time(x), self.steps)), x.shape[0])
        return x + self.mlp(self.norm2(x))


class SplitHeadsAttention(Attention):
    """Model 4: as in scenic, half of the heads, the first, look along time, and the rest within a step."""

    def __init__(self, width: int, heads: int, steps: int) -> None:
        super().__init__(width, heads, qkv_bias=True)
        self.steps = steps

    def forward(self, x: Tensor) -> Tensor:
        q_time, q_space, k_time, k_space, v_time, v_space = self.qkv(x).chunk(6, dim=-1)
        time = self._attend(*(_by_place(part, self.steps) for part in (q_time, k_time, v_time)))
        space = self._attend(*(_by_step(part, self.steps) for part in (q_space, k_space, v_space)))
        return self.proj(torch.cat([_from_places(time, x.shape[0]), space.reshape(q_space.shape)], dim=-1))

    def _attend(self, *parts: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads // 2, -1)).transpose(1, 2) for part in parts)
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class ViViT(Encoder):
    """Models 1, 3 and 4, which have one encoder over all of a clip's tokens."""

    def __init__(self, spec: ModelSpec, video: Video, classes: int, epsilon: float) -> None:
        steps = 1 if video.factorisation == "encoder" else video.steps
        blocks = [_block(spec, video, epsilon) for _ in range(spec.depth)]
        norm = nn.LayerNorm(spec.width, epsilon)
        super().__init__(spec.width, steps * spec.patches, blocks, norm, video.has_class_token)
        self.patch_embed = (FrameEmbedding if video.sampled else TubeletEmbedding)(spec, video)
        self.head = nn.Linear(spec.width, classes)

    def forward(self, clips: Tensor) -> Tensor:
        return self.head(self.encode(self.patch_embed(clips)))


class FactorisedEncoder(ViViT):
    """Model 2: each time step becomes one vector, and a second encoder reads those."""

    def __init__(self, spec: ModelSpec, video: Video, classes: int, epsilon: float) -> None:
        super().__init__(spec, video, classes, epsilon)
        blocks = [_block(spec, video, epsilon) for _ in range(video.temporal_depth)]
        self.steps = video.steps
        self.temporal = Encoder(spec.width, video.steps, blocks, nn.LayerNorm(spec.width, epsilon))

    def spatial_encoder(self, step: Tensor) -> Tensor:
        return self.encode(self.patch_embed(step))

    def temporal_encoder(self, vectors: Tensor) -> Tensor:
        return self.head(self.temporal.encode(vectors))

    def forward(self, clips: Tensor) -> Tensor:
        vectors = self.encode(_by_step(self.patch_embed(clips), self.steps))
        return self.temporal_encoder(vectors.unflatten(0, (-1, self.steps)))


def _block(spec: ModelSpec, video: Video, epsilon: float) -> Block:
    if video.factorisation == "self-attention":
        return SpaceThenTimeBlock(spec, epsilon, video.steps)
    block = plain_block(spec, spec.width, epsilon, qkv_bias=True)
    if video.factorisation == "dot-product":
        block.attn = SplitHeadsAttention(spec.width, spec.heads, video.steps)
    return block


def resize_positions(table: Tensor, before: tuple[int, int, int], after: tuple[int, int, int]) -> Tensor:
    """Linearly in time, rows and columns, as in scenic, so time never mixes with space. A class row stays."""
    if before == after:
        return table
    leading = table.shape[1] - before[0] * before[1] * before[2]
    volume = table[:, leading:].transpose(1, 2).unflatten(2, before)
    rows = functional.interpolate(volume, after, mode="trilinear").flatten(2).transpose(1, 2)
    return torch.cat([table[:, :leading], rows], dim=1)
