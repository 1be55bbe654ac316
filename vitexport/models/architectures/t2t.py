"""T2T-ViT (Yuan et al. 2021, arXiv:2101.11986), with the authors' key names and their CNN-like backbones.

Its token layers use Performer attention (Choromanski et al. 2021, arXiv:2009.14794), or the ordinary kind.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitexport.models.architectures.vit import Attention, Block, Encoder, Mlp, plain_block
from vitexport.models.registry import ModelSpec

TOKEN_WIDTH = 64
_FEATURES = 32
_LOG_FLOOR = math.log(1e-8 * _FEATURES)
"""The paper's 1e-8, with the factors of 1/sqrt(32) that keys and queries each have."""
_SE_REDUCTION = 16
_DENSE_GROWTH = 64


class TokenPerformer(nn.Module):
    """Performer: linear attention through fixed random features, computed on logarithms.

    The paper's form divides sums of exponentials, which overflow FP16, and adds 1e-8, which FP16 cannot
    hold. Here each query takes a softmax over the 32 features, with one more term in its denominator for the
    1e-8. The function is the same, and no value is ever large.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.kqv = nn.Linear(width, 3 * TOKEN_WIDTH)
        self.proj = nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH)
        self.norm2 = nn.LayerNorm(TOKEN_WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH), nn.GELU(), nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH)
        )
        self.w = nn.Buffer(nn.init.orthogonal_(torch.empty(_FEATURES, TOKEN_WIDTH), math.sqrt(_FEATURES)))

    def forward(self, x: Tensor) -> Tensor:
        keys_and_queries, v = self.kqv(self.norm1(x)).split([2 * TOKEN_WIDTH, TOKEN_WIDTH], dim=-1)
        x = v + self._attend(keys_and_queries.unflatten(-1, (2, TOKEN_WIDTH)), v)
        return x + self.mlp(self.norm2(x))

    def _attend(self, kq: Tensor, v: Tensor) -> Tensor:
        # Keys and queries go through the features together, as one kernel.
        features = functional.linear(kq, self.w) - ((kq * kq).sum(dim=-1) / 2).unsqueeze(-1)
        keys, queries = features[:, :, 0].transpose(1, 2), features[:, :, 1]
        weights = keys.softmax(dim=-1)
        log_mass = keys.amax(dim=-1) - weights.amax(dim=-1).log()

        logits = queries + log_mass.unsqueeze(1)
        peak = logits.amax(dim=-1, keepdim=True).clamp(min=_LOG_FLOOR)
        terms = (logits - peak).exp()
        fractions = terms / (terms.sum(dim=-1, keepdim=True) + (_LOG_FLOOR - peak).exp())
        # The 32 features' values are projected in place of every token's.
        return fractions @ functional.linear(weights @ v, self.proj.weight) + self.proj.bias


class TokenAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # By the input's width, not the head's: the weights were trained so.
        self.scale = width**-0.5
        self.qkv = nn.Linear(width, 3 * TOKEN_WIDTH, bias=False)
        self.proj = nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        # TensorRT does not fuse a lone head, and would store all 3136 x 3136 weights. So each half of the
        # queries is a head.
        keys, values = (part.unsqueeze(1).expand(-1, 2, -1, -1) for part in (k, v))
        queries = q.unflatten(1, (2, -1))
        attended = functional.scaled_dot_product_attention(queries, keys, values, scale=self.scale)
        return v + self.proj(attended.flatten(1, 2))


class TokenTransformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = TokenAttention(width)
        self.norm2 = nn.LayerNorm(TOKEN_WIDTH)
        self.mlp = Mlp(TOKEN_WIDTH, TOKEN_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class TokensToToken(nn.Module):
    """Three overlapping soft splits, with a token layer after the first two."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        layer = TokenPerformer if spec.tokens == "performer" else TokenTransformer
        self.soft_split0 = nn.Unfold(7, stride=4, padding=2)
        self.attention1 = layer(3 * 7 * 7)
        self.soft_split1 = nn.Unfold(3, stride=2, padding=1)
        self.attention2 = layer(TOKEN_WIDTH * 3 * 3)
        self.soft_split2 = nn.Unfold(3, stride=2, padding=1)
        self.project = nn.Linear(TOKEN_WIDTH * 3 * 3, spec.width)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        x = self.attention1(self.soft_split0(images).transpose(1, 2))
        x = x.transpose(1, 2).unflatten(2, (height // 4, width // 4))
        x = self.attention2(self.soft_split1(x).transpose(1, 2))
        x = x.transpose(1, 2).unflatten(2, (height // 8, width // 8))
        return self.project(self.soft_split2(x).transpose(1, 2))


class ConvolutionTokens(nn.Module):
    """The paper's ablation. Its authors' code defines nothing between the three convolutions."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.soft_split0 = nn.Conv2d(3, TOKEN_WIDTH, 7, stride=4, padding=2)
        self.soft_split1 = nn.Conv2d(TOKEN_WIDTH, TOKEN_WIDTH, 3, stride=2, padding=1)
        self.project = nn.Conv2d(TOKEN_WIDTH, spec.width, 3, stride=2, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        return self.project(self.soft_split1(self.soft_split0(images))).flatten(2).transpose(1, 2)


class T2TViT(Encoder):
    def __init__(self, spec: ModelSpec, classes: int, epsilon: float) -> None:
        blocks, final_width = _backbone(spec, epsilon)
        super().__init__(spec.width, spec.patches, blocks, nn.LayerNorm(final_width, epsilon))
        self.head = nn.Linear(final_width, classes)
        self.tokens_to_token = (ConvolutionTokens if spec.tokens == "convolution" else TokensToToken)(spec)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encode(self.tokens_to_token(images)))


def _backbone(spec: ModelSpec, epsilon: float) -> tuple[list[nn.Module], int]:
    """The blocks, and their output width. ResNeXt and Wide are "plain", with more heads or channels."""
    width, depth = spec.width, range(spec.depth)
    match spec.backbone:
        case "plain":
            return [plain_block(spec, width, epsilon, qkv_bias=False) for _ in depth], width
        case "se":
            hidden = spec.mlp_ratio * width
            return [Block(width, epsilon, SeAttention(spec), Mlp(width, hidden)) for _ in depth], width
        case "ghost":
            return [Block(width, epsilon, GhostAttention(spec), GhostMlp(width)) for _ in depth], width
        case "dense":
            blocks: list[nn.Module] = []
            for layers in spec.stages:
                if blocks:
                    blocks.append(Transition(width))
                    width //= 2
                for _ in range(layers):
                    blocks.append(DenseBlock(spec, width, epsilon))
                    width += _DENSE_GROWTH
            return blocks, width


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = width // _SE_REDUCTION
        self.fc = nn.Sequential(
            nn.Linear(width, narrow, bias=False),
            nn.ReLU(),
            nn.Linear(narrow, width, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc(x.mean(dim=1, keepdim=True))


class SeAttention(Attention):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec.width, spec.heads, qkv_bias=False)
        self.se_layer = SqueezeExcite(spec.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.se_layer(super().forward(x))


class Gain(nn.Module):
    """A factor for each channel. Checkpoints store it as a depthwise 1-D convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, 1, 1).uniform_(-1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.flatten()


class GhostAttention(nn.Module):
    """Half of the heads are computed. The other half are rescaled copies of them."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.heads, half = spec.heads, spec.width // 2
        self.q, self.k, self.v = (nn.Linear(spec.width, half, bias=False) for _ in range(3))
        self.cheap_operation_q, self.cheap_operation_k, self.cheap_operation_v = map(Gain, [half] * 3)
        self.proj = nn.Linear(spec.width, spec.width)

    def forward(self, x: Tensor) -> Tensor:
        q = self._by_head(self.q(x), self.cheap_operation_q)
        k = self._by_head(self.k(x), self.cheap_operation_k)
        v = self._by_head(self.v(x), self.cheap_operation_v)
        return self.proj(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def _by_head(self, half: Tensor, gain: Gain) -> Tensor:
        return torch.cat([half, gain(half)], dim=-1).unflatten(-1, (self.heads, -1)).transpose(1, 2)


class GhostMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, width)
        self.cheap_operation2, self.cheap_operation3 = Gain(width), Gain(width)
        self.fc2 = nn.Linear(3 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.gelu(self.fc1(x))
        ghosts = (functional.gelu(gain(hidden)) for gain in (self.cheap_operation2, self.cheap_operation3))
        return self.fc2(torch.cat([hidden, *ghosts], dim=-1))


class DenseBlock(Block):
    """A whole block, whose result is narrowed and appended to its input."""

    def __init__(self, spec: ModelSpec, width: int, epsilon: float) -> None:
        attention = Attention(width, spec.heads, qkv_bias=False)
        super().__init__(width, epsilon, attention, Mlp(width, spec.mlp_ratio * width))
        self.dense_linear = nn.Linear(width, _DENSE_GROWTH)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.dense_linear(super().forward(x))], dim=-1)


class Transition(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width // 2)

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(self.linear(x))
