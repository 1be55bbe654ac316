"""The built-in ViViTs, with published, trained or random weights, or started from a ViT's."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vitexport.bundle import Size, Start, Weights
from vitexport.errors import InputError, opt, warn
from vitexport.models.architectures.vit import set_gelu
from vitexport.models.architectures.vivit import FactorisedEncoder, ViViT, resize_positions
from vitexport.models.checkpoints import libraries, state
from vitexport.models.checkpoints.reading import Tensors
from vitexport.models.outputs import WRAPPED, Adapter
from vitexport.models.registry import MODELS, Factorisation, ModelSpec, Video, image_model_of
from vitexport.models.request import Request
from vitexport.models.sources import built_in
from vitexport.models.torch_model import Encoders, TorchModel, seeded
from vitexport.names import InitMethod, TaskName

_UNTRAINED: dict[Factorisation, tuple[str, ...]] = {
    "none": (),
    "encoder": ("temporal encoder",),
    # These two have no class token, which is all that the ViT's head has ever read.
    "self-attention": ("temporal attention", "pooled head"),
    "dot-product": ("temporal heads", "pooled head"),
}
_SAME_OUTPUT = 1e-4
"""Relative to the largest."""
_FILTER = "patch_embed.proj.weight"


def build(
    spec: ModelSpec, video: Video, classes: int, library: libraries.Library = libraries.SCENIC
) -> ViViT:
    kind = FactorisedEncoder if video.factorisation == "encoder" else ViViT
    module = kind(spec, video, classes, library.epsilon).eval()
    set_gelu(module, library.gelu)
    return module


def load(request: Request) -> TorchModel:
    spec = MODELS[request.source.name]
    assert spec.video is not None
    built_in.require_whole_tokens(spec, request.size)
    video = _as_asked(spec.video, request)
    if request.random_weights:
        size = request.size or (spec.size, spec.size)
        with seeded():
            module = build(spec, video, spec.classes)
        _resize_tables(module, spec, video, video, size)
        model = TorchModel(spec.name, module, Weights(origin="random"), libraries.SCENIC.preprocessing(size))
        return _for_clips(model, video, request.task or "classify")
    if request.checkpoint:
        return _from_checkpoint(request, spec)
    return built_in.with_published_weights(request, spec, _from_checkpoint)


def _as_asked(video: Video, request: Request) -> Video:
    frames = request.frames or video.frames
    sampled = request.sampled_frames or (video.sampled and min(video.sampled, frames))
    if not sampled:
        require_whole_tubelets(frames, video.tubelet)
    elif sampled > frames:
        raise InputError(
            f"{sampled} frames cannot be sampled from {frames}.", f"Pass {opt.frames(sampled)} or more."
        )
    stride = request.frame_stride or video.frame_stride
    return replace(video, frames=frames, frame_stride=stride, sampled=sampled)


def require_whole_tubelets(frames: int, tubelet: int) -> None:
    if frames % tubelet:
        nearest = dict.fromkeys(max(frames // tubelet + up, 1) * tubelet for up in (0, 1))
        raise InputError(
            f"A tubelet is {tubelet} frames, and {frames} is not a multiple of that.",
            f"Use {opt.frames} {' or '.join(map(str, nearest))}.",
        )


def _for_clips(model: TorchModel, video: Video, task: TaskName) -> TorchModel:
    """With what a ViViT adds to its bundle."""
    module, encoders = model.module, None
    if task == "embed":
        module.head = nn.Identity()
    # Frames that are sampled unevenly do not recur from one window to the next.
    if isinstance(module, FactorisedEncoder) and video.sampled in (None, video.frames):
        encoders = Encoders(
            Adapter(module, FactorisedEncoder.spatial_encoder),
            Adapter(module, FactorisedEncoder.temporal_encoder),
            step_frames=video.frames // video.steps,
            width=module.pos_embed.shape[-1],
        )
    clip = {"frames": video.frames, "frame_stride": video.frame_stride}
    clips = model.preprocessing.model_copy(update=clip)
    return replace(model, preprocessing=clips, task=task, sampled_frames=video.sampled, encoders=encoders)


def _from_checkpoint(request: Request, spec: ModelSpec) -> TorchModel:
    checkpoint, weights = state.open_checkpoint(request)
    library, tensors = libraries.recognise(state.without_losses(checkpoint.tensors))
    trained_spec, trained = _as_trained(spec, tensors, request)
    # An image model has the very tensors of model 1 on sampled frames.
    is_known_video = library is libraries.SCENIC or request.sampled_frames == trained.steps
    if not (is_known_video and trained.steps > 1) and built_in.fitting_model(tensors):
        raise InputError(
            f"{request.checkpoint} holds an image model.",
            f"Pass it to {opt.init_from}, in place of {opt.checkpoint}.",
        )
    if found := state.mismatches(_skeleton(trained_spec, trained, tensors, request).state_dict(), tensors):
        raise state.mismatch_error(request.checkpoint, spec.name, found, _what_would_fit(tensors, request))
    if request.sampled_frames and not trained.sampled:
        raise InputError("These weights were trained on tubelets.", f"Leave out {opt.sampled_frames}.")

    video, size = _as_asked(trained, request), request.size or (trained_spec.size, trained_spec.size)
    if video.steps != trained.steps:
        warn(f"The model was trained on {trained.steps} time steps. Positions are resized to {video.steps}.")
    module = _skeleton(trained_spec, video, tensors, request)
    for owner in (each for each in ("", "temporal.") if f"{each}pos_embed" in tensors):
        module.get_submodule(owner.rstrip(".")).pos_embed = nn.Parameter(tensors[f"{owner}pos_embed"])
    module.load_state_dict(tensors, assign=True)
    _resize_tables(module, trained_spec, trained, video, size)
    # Whatever the key names: transformers' ViViT is a port of scenic's.
    preprocessing = libraries.SCENIC.preprocessing(size)
    model = TorchModel(spec.name, module, weights, preprocessing, origin=built_in.PUBLISHED)
    return _for_clips(model, video, request.task or "classify")


def _skeleton(spec: ModelSpec, video: Video, tensors: Tensors, request: Request) -> ViViT:
    """The model without storage."""
    with torch.device("meta"):
        module = build(spec, video, built_in.classes_in(tensors, spec))
    if request.features and "head.weight" not in tensors:
        module.head = nn.Identity()
    return module


def _as_trained(spec: ModelSpec, tensors: Tensors, request: Request) -> tuple[ModelSpec, Video]:
    """The depths, embedding and grid that the tensors imply. Published configs are not always right."""
    assert spec.video is not None

    def depth(prefix: str) -> int:
        return len({found[1] for key in tensors if (found := re.match(rf"{prefix}blocks\.(\d+)\.", key))})

    def rows(name: str) -> int:
        table = tensors.get(name)
        return table.shape[1] - video.has_class_token if table is not None and table.ndim == 3 else 0

    video, kernel = spec.video, tensors.get("patch_embed.proj.weight", torch.empty(0))
    tubelet = kernel.shape[2] if kernel.ndim == 5 else video.tubelet
    side = spec.size // spec.stride
    if video.factorisation == "encoder":
        steps, side = rows("temporal.pos_embed") or video.steps, math.isqrt(rows("pos_embed")) or side
    else:
        asked_steps = request.sampled_frames or (request.frames or video.frames) // tubelet
        asked_side = request.size[0] // spec.stride if request.size else side
        steps, side = _grid_of(rows("pos_embed"), (video.steps, side), (asked_steps, asked_side))
    video = replace(video, tubelet=tubelet, frames=steps * tubelet, temporal_depth=depth(r"temporal\.") or 1)
    if kernel.ndim == 4:
        video = replace(video, sampled=steps, frames=max(spec.video.frames, steps))
    return replace(spec, depth=depth("") or spec.depth, size=side * spec.stride), video


def _grid_of(rows: int, usual: tuple[int, int], asked: tuple[int, int]) -> tuple[int, int]:
    """Time steps, and patches along a side. 3,136 rows are 16 x 14 x 14, but also 4 x 28 x 28."""
    guesses = [usual, asked]
    guesses += [(rows // side**2, side) for _, side in (usual, asked)]
    guesses += [(steps, math.isqrt(rows // steps)) for steps, _ in (usual, asked) if steps]
    return next((each for each in guesses if 0 < each[0] * each[1] ** 2 == rows), usual)


def _resize_tables(module: ViViT, spec: ModelSpec, before: Video, after: Video, size: Size) -> None:
    steps = before.steps, after.steps
    if isinstance(module, FactorisedEncoder):
        table = resize_positions(module.temporal.pos_embed.data, (steps[0], 1, 1), (steps[1], 1, 1))
        module.temporal.pos_embed, steps = nn.Parameter(table), (1, 1)
    side, rows, columns = (length // spec.stride for length in (spec.size, *size))
    table = resize_positions(module.pos_embed.data, (steps[0], side, side), (steps[1], rows, columns))
    module.pos_embed = nn.Parameter(table)


def _what_would_fit(tensors: Tensors, request: Request) -> str:
    for name, spec in MODELS.items():
        if spec.video:
            module = _skeleton(*_as_trained(spec, tensors, request), tensors, replace(request, features=True))
            if not state.mismatches(module.state_dict(), tensors):
                headless = isinstance(module.head, nn.Identity) and not request.features
                return built_in.fits(name, headless=headless)
    return "No built-in ViViT fits it: check the file, or name its model as hf:FOLDER or file.py:callable."


def image_request(request: Request) -> Request:
    """For the ViT. A plain one needs no remote code."""
    assert request.init_from is not None
    unset: dict[str, Any] = dict.fromkeys(("frames", "frame_stride", "sampled_frames", "init_from", "init"))
    return replace(request, source=request.init_from, trust_remote_code=False, transform=None, **unset)


def start(vit: TorchModel, request: Request) -> TorchModel:
    """For `init_from`. The ViViT keeps the ViT's activation, epsilon, head and preprocessing."""
    spec, method = MODELS[request.source.name], request.init or "central"
    assert spec.video is not None
    video = _as_asked(spec.video, request)
    own = {key.removeprefix(f"{WRAPPED}."): tensor for key, tensor in vit.module.state_dict().items()}
    tensors = libraries.recognise(own)[1]
    library = _library_that_reproduces(vit, tensors, spec)
    with seeded():
        module = _filled(spec, video, tensors, library, method)
    started = Start(model=vit.name, method=method, untrained=_UNTRAINED[video.factorisation])
    weights = vit.weights.model_copy(update={"started_from": started})
    model = replace(vit, name=spec.name, module=module, weights=weights, upstream=None)
    return _for_clips(model, video, vit.task)


def _library_that_reproduces(vit: TorchModel, tensors: Tensors, spec: ModelSpec) -> libraries.Library:
    """Tensors show neither the heads nor the activation, so our ViT must give the source's own output."""
    image_spec = image_model_of(spec)
    fix = f"Name a plain ViT like {image_spec.name}, at the size that it was trained at."
    norms = (each.eps for each in vit.module.modules() if isinstance(each, nn.LayerNorm))
    library = replace(libraries.SCENIC, epsilon=next(norms, libraries.SCENIC.epsilon))
    plain = built_in.skeleton(image_spec, tensors, library, headless=True)[1]
    rows, columns = (side // spec.stride for side in vit.preprocessing.size)
    plain.pos_embed = nn.Parameter(torch.empty(1, rows * columns + 1, spec.width))
    if found := state.mismatches(plain.state_dict(), tensors):
        raise state.mismatch_error(vit.name, spec.name, found, fix)
    plain.load_state_dict(tensors, assign=True)

    image = np.random.default_rng(0).standard_normal((1, *vit.preprocessing.normalised_shape), np.float32)
    wanted = vit.run(image)

    def error(candidate: libraries.Library) -> float:
        set_gelu(plain, candidate.gelu)
        return float(np.abs(replace(vit, module=plain).run(image) - wanted).max())

    errors = {each: error(each) for each in (replace(library, gelu="none"), library)}
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= _SAME_OUTPUT * np.abs(wanted).max():
        raise InputError(f"{vit.name} has a ViT's tensors, but computes something else with them.", fix)
    return best


def _filled(
    spec: ModelSpec, video: Video, vit: Tensors, library: libraries.Library, method: InitMethod
) -> ViViT:
    module = build(spec, video, built_in.classes_in(vit, spec), library)
    if "head.weight" not in vit:
        module.head = nn.Identity()
    tensors = dict(vit)
    if not video.sampled:
        tensors[_FILTER] = _tubelet_filter(vit[_FILTER], video.tubelet, method)
    if video.factorisation != "encoder":
        first, patches = vit["pos_embed"][:, : int(video.has_class_token)], vit["pos_embed"][:, 1:]
        tensors["pos_embed"] = torch.cat([first, *[patches] * video.steps], dim=1)
    if not video.has_class_token:
        del tensors["cls_token"]
    for key in module.state_dict():
        # With only its output at zero, temporal attention does nothing and could still be trained.
        if "_time." in key:
            spatial = vit[key.replace("norm_time", "norm1").replace("attn_time", "attn")]
            tensors[key] = torch.zeros_like(spatial) if ".proj." in key else spatial
    module.pos_embed = nn.Parameter(tensors["pos_embed"].clone())
    module.load_state_dict(module.state_dict() | tensors)
    return module


def _tubelet_filter(image_filter: Tensor, frames: int, method: InitMethod) -> Tensor:
    weights = torch.full((frames,), 1 / frames) if method == "inflate" else torch.eye(frames)[frames // 2]
    return image_filter[:, :, None] * weights[:, None, None]
