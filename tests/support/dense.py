"""Tiny models whose outputs are boxes, maps or several tensors, as a user would write them."""

import torch
from torch import nn

SIZE = (32, 48)
AS_DETR = {"preprocessing": "imagenet", "scores": "softmax", "box_format": "cxcywh"}
"""The options that state how `Detector` is fed and read."""
AS_RT_DETR = {"preprocessing": "unit", "interpolation": "bilinear"}
"""Those for a file that `Ranking` wrote."""


class Trunk(nn.Module):
    def __init__(self, channels=3):
        super().__init__()
        self.patches = nn.Conv2d(channels, 32, 8, 8)
        self.norm, self.mix = nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        return tokens + nn.functional.silu(self.mix(self.norm(tokens)))


class Embedder(Trunk):
    def forward(self, images):
        return super().forward(images).mean(1)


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


class Squares(nn.Module):
    """A true detector of one red, one green and one blue square on black. It takes values from 0 to 1."""

    def forward(self, images):
        shown = ((images - 0.4) * 5).clamp(0, 1)
        area = shown.sum((2, 3)) + 1e-3
        height, width = images.shape[2:]
        x = (shown.sum(2) * (torch.arange(width) + 0.5)).sum(2) / area
        y = (shown.sum(3) * (torch.arange(height) + 0.5)).sum(2) / area
        boxes = torch.stack([x / width, y / height, area.sqrt() / width, area.sqrt() / height], 2)
        logits = torch.eye(3) * (area.clamp(max=8) + 5)[..., None] - 9
        return {"pred_logits": logits, "pred_boxes": boxes}


class Masker(Detector):
    def __init__(self):
        super().__init__()
        self.shapes = nn.Linear(32, 32)

    def forward(self, images):
        tokens = self.trunk(images)
        masks = self.shapes(tokens) @ tokens.transpose(1, 2)
        return super().forward(images) | {"pred_masks": masks.unflatten(2, (SIZE[0] // 8, SIZE[1] // 8))}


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


class Ranking(nn.Module):
    """A detector with its top-k inside, as RT-DETR's authors deploy theirs."""

    def __init__(self, detector, kept):
        super().__init__()
        self.detector, self.kept = detector, kept

    def forward(self, images, sizes):
        found = self.detector(images)
        logits, boxes = found["logits" if "logits" in found else "pred_logits"], found["pred_boxes"]
        corners = torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], 2)
        scores, places = logits.sigmoid().flatten(1).topk(self.kept)
        queries = places // int(logits.shape[2])
        corners = (corners * sizes.repeat(1, 2)[:, None]).gather(1, queries[..., None].repeat(1, 1, 4))
        return places - queries * int(logits.shape[2]), corners, scores

    def write(self, path, size=SIZE):
        torch.onnx.export(
            self.eval(),
            (torch.rand(1, 3, *size), torch.tensor([size[::-1]])),
            path,
            input_names=["images", "orig_target_sizes"],
            output_names=["labels", "boxes", "scores"],
            dynamic_axes={"images": {0: "N"}, "orig_target_sizes": {0: "N"}},
            opset_version=16,
            dynamo=False,
        )
        return path


def rt_detr_like():
    """Four classes, each scored by a sigmoid."""
    detector = Detector()
    with torch.no_grad():
        detector.classes.weight /= 4
        detector.classes.bias.fill_(-1)
    return Ranking(detector, 20)
