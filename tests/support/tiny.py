"""The real architectures, small enough to export in a second."""

from typing import get_args

import torch

from vitexport.models import loading
from vitexport.models.checkpoints import libraries
from vitexport.models.registry import Factorisation, ModelSpec, Release, Video
from vitexport.models.request import Request, Source
from vitexport.models.sources import built_in, built_in_video

T2T = ModelSpec("tiny_t2t", "performer", 64, 2, 2, 2, 0.2, Release("tiny.pth.tar"), size=64)
T2T_TRANSFORMER = ModelSpec("tiny_t2t_t", "transformer", 64, 2, 2, 2, 0.2, size=64)
VIT = ModelSpec("tiny_vit", "patches", 64, 3, 2, 4, 0.2, size=64)
VIVITS = {
    kind: ModelSpec(
        f"tiny_vivit_{kind}",
        "patches",
        *(64, 3, 2, 4, 0.2),
        Release(f"kinetics_400/{kind}/checkpoint"),
        size=64,
        dataset="kinetics400",
        video=Video(kind, frames=8, temporal_depth=1),
    )
    for kind in get_args(Factorisation)
}


def module(spec, classes=1000, seed=0):
    """No weight is left at 0 or 1, where a rewrite that dropped it would go unseen."""
    torch.manual_seed(seed)
    if spec.video:
        return jitter(built_in_video.build(spec, spec.video, classes))
    return jitter(built_in.build(spec, classes, libraries.native_to(spec).epsilon))


def load(spec, checkpoint=None, **options):
    with loading.opened(Request(Source.parse(spec.name), checkpoint, **options)) as model:
        return model


def jitter(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def transformers_model(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    shallow = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    torch.manual_seed(0)
    return jitter(kind(kind.config_class(**shallow | {"image_size": 64, "patch_size": 16} | settings)))


def transformers_vivit(**settings):
    like_ours = {"num_hidden_layers": 3, "intermediate_size": 256, "num_frames": 8, "num_labels": 10}
    return transformers_model("VivitForVideoClassification", initializer_range=0.1, **like_ours | settings)
