"""A ViT of two blocks with seeded random weights, small enough to commit. A board cannot export one."""

import sys

import vitexport
from vitexport.models.registry import MODELS, ModelSpec

SPEC = ModelSpec("small_vit", "patches", 64, 2, 2, 1, 0.1, stride=8, size=48, dataset="cifar10")

if __name__ == "__main__":
    MODELS[SPEC.name] = SPEC
    vitexport.export(
        SPEC.name,
        output=sys.argv[1],
        random_weights=True,
        fp16=True,
        int8=True,
        fp8=True,
        batch="1:4",
        uint8_input=True,
    )
