"""Shallow copies of other people's architectures."""

import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional

from tests.support import paper, tiny


class SomeoneElsesT2T(nn.Module):
    """Written apart from ours: both kinds of unfold, einsum throughout, and q, k and v by chunks."""

    def __init__(self):
        super().__init__()
        self.split = nn.Unfold(7, stride=4, padding=2)
        self.first, self.second = paper.PaperPerformer(147), paper.PaperPerformer(576)
        self.project, self.head = nn.Linear(576, 64), nn.Linear(64, 10)
        self.norm, self.qkv, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        x = self.first(self.split(x).transpose(1, 2))
        for layer, side in ((self.second, 16), (self.project, 8)):
            maps = x.permute(0, 2, 1).reshape(len(x), 64, side, side)
            x = layer(functional.unfold(maps, 3, stride=2, padding=1).permute(0, 2, 1))
        q, k, v = (
            part.unflatten(-1, (2, 32)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1)
        )
        weights = (torch.einsum("bhid,bhjd->bhij", q, k) / 32**0.5).softmax(-1)
        x = x + self.out(torch.einsum("bhij,bhjd->bhid", weights, v).transpose(1, 2).flatten(2))
        return self.head(x.mean(1))


def from_timm(name, **settings):
    return lambda: timm.create_model(name, num_classes=10, **settings)


SMALL = {"depth": 2, "embed_dim": 48, "img_size": 64}
MAKERS = {
    "distillation token": from_timm("deit_tiny_distilled_patch16_224", **SMALL),
    "registers and LayerScale": from_timm("vit_small_patch14_reg4_dinov2", patch_size=16, **SMALL),
    "position bias": from_timm("beit_base_patch16_224", **SMALL),
    "windows": from_timm(
        "swin_tiny_patch4_window7_224", depths=[2], num_heads=[2], embed_dim=32, img_size=64, window_size=8
    ),
    "separate q, k and v": lambda: tiny.transformers_model("Dinov2Model", image_size=96),
    "nn.MultiheadAttention": lambda: torchvision.models.VisionTransformer(
        64, 16, 2, 2, 64, 128, num_classes=10
    ),
    "unfold and einsum": SomeoneElsesT2T,
    "fold": lambda: timm.models.volo.VOLO(
        (1, 1, 0, 0),
        64,
        num_classes=10,
        stem_hidden_dim=8,
        embed_dims=(32,) * 4,
        num_heads=(2,) * 4,
        post_layers=None,
        use_aux_head=False,
        global_pool="avg",
    ),
}
