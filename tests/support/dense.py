"""Tiny models whose outputs are boxes, maps or several tensors, as a user would write them."""

import torch
from torch import nn

SIZE = (32, 48)


class Trunk(nn.Module):
    def __init__(self, channels=3):
        super().__init__()
        self.patches = nn.Conv2d(channels, 32, 8, 8)
        self.norm, self.mix = nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        return tokens + nn.functional.silu(self.mix(self.norm(tokens)))


class Detector(nn.Module):
    """Three classes and no-object, which most queries choose."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.classes, self.boxes = Trunk(), nn.Linear(32, 4), nn.Linear(32, 4)
        with torch.no_grad():
            self.classes.weight *= 12
            self.classes.bias[-1] = 7

    def forward(self, images):
        tokens = self.trunk(images)
        boxes = self.boxes(tokens).sigmoid() * torch.tensor([1, 1, 0.6, 0.6])
        return {"pred_logits": self.classes(tokens), "pred_boxes": boxes}


class Mapper(nn.Module):
    def __init__(self, maps, channels=3):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.head = Trunk(channels), nn.Linear(32, maps)

    def forward(self, images):
        return self.head(self.trunk(images)).transpose(1, 2).unflatten(2, (SIZE[0] // 8, SIZE[1] // 8))


class Many(nn.Module):
    """With outputs of very different scales, of other types, without a batch, and with awkward names."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.large, self.small = Trunk(), nn.Linear(32, 5), nn.Linear(32, 2)
        self.register_buffer("anchors", torch.rand(6, 2))

    def forward(self, images):
        tokens = self.trunk(images)
        large = 100 * self.large(tokens)
        return {
            "linear": large,
            "again": large,
            "aux": [self.small(tokens.mean(1)) / 100, tokens.mean((1, 2))],
            "input": (images[:, 0, 0, 0] > 9).long() + 7,
            "file": self.anchors,
            "is it/so?": images[:, 0, :2, 0] > 9,
        }
