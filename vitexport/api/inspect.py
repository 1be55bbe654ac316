"""`vitexport.inspect`."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitexport import extras, progress
from vitexport.api.options import Numbers, parse_size
from vitexport.bundle import Bundle, StrPath, read_bundle
from vitexport.errors import InputError, opt
from vitexport.extras import require
from vitexport.media.images import ImageLike, to_rgb
from vitexport.models.request import Request, Source
from vitexport.names import MANIFEST
from vitexport.report import inspection_files
from vitexport.report.features import InspectedModel, require_images
from vitexport.results import Result

if TYPE_CHECKING:
    from torch import nn

_MOST_MODELS = 6


@dataclass(frozen=True)
class Inspection(Result):
    page: Path
    figures: list[Path]
    models: list[InspectedModel]

    def json_fields(self) -> dict[str, Any]:
        found = [
            {"name": m.name, "random_weights": m.random_weights, "prediction": m.answer, "layers": m.layers}
            for m in self.models
        ]
        return vars(self) | {"models": found}


def inspect(
    *models: "StrPath | nn.Module",
    image: ImageLike,
    output: StrPath = "inspection",
    checkpoint: StrPath | None = None,
    random_weights: bool = False,
    size: Numbers | None = None,
    merge_tokens: int = 0,
    trust_checkpoint: bool = False,
    trust_remote_code: bool = False,
) -> Inspection:
    """Draw what image models compute on one image, as PNGs and a page in the folder `output`.

    Each model is a bundle, or what `export` takes. The other options are for those that are not bundles.
    """
    if not 1 <= len(models) <= _MOST_MODELS:
        raise InputError(f"{len(models)} models cannot be set side by side.", f"Name 1 to {_MOST_MODELS}.")
    if merge_tokens < 0:
        raise InputError(f"{opt.merge_tokens} counts tokens.", "Pass a whole number from 0.")
    subjects: list[Bundle | Request] = [
        _image_bundle(each)
        if isinstance(each, str | PathLike) and _means_a_bundle(fspath(each))
        else Request(
            Source.of(fspath(each) if isinstance(each, PathLike) else each),
            checkpoint=None if checkpoint is None else Path(checkpoint),
            random_weights=random_weights,
            size=None if size is None else parse_size(size),
            trust_checkpoint=trust_checkpoint,
            trust_remote_code=trust_remote_code,
            may_drop_outputs=True,
        )
        for each in models
    ]
    _require_use(subjects, checkpoint is not None, bool(random_weights or size or merge_tokens))
    depths = [it.manifest.preprocessing.bit_depth if isinstance(it, Bundle) else None for it in subjects]
    images, folder = {depth: to_rgb(image, bit_depth=depth) for depth in set(depths)}, Path(output)
    inspection_files.require_free(folder)
    extras.require_exporter()
    require("matplotlib", extra="export")
    from vitexport.report.inspection import inspect_model

    pairs = progress.track(list(zip(subjects, models, depths, strict=True)), "Inspecting")
    found = [inspect_model(subject, given, images[depth], merge_tokens) for subject, given, depth in pairs]
    source = Path(image).name if isinstance(image, str | PathLike) else "an image"
    return Inspection(*inspection_files.write(folder, found, source), found)


def _means_a_bundle(name: str) -> bool:
    """A path that is no bundle then gets the error of one. A model's name has a slash only beside a colon."""
    is_a_path = len(Path(name).parts) > 1 and ":" not in name and not Path(name).is_file()
    return is_a_path or (Path(name) / MANIFEST).is_file()


def _image_bundle(path: StrPath) -> Bundle:
    """Opened without the note on random weights, since the results say which models have them."""
    bundle = read_bundle(path)
    require_images(fspath(path), bundle.manifest.preprocessing)
    return bundle


def _require_use(subjects: Sequence[Bundle | Request], has_checkpoint: bool, has_options: bool) -> None:
    count = sum(isinstance(each, Request) for each in subjects)
    if (has_checkpoint or has_options) and not count:
        raise InputError("A bundle has its own weights, size and merging.", "Leave those options out.")
    if has_checkpoint and count > 1:
        raise InputError(
            f"{opt.checkpoint} is one model's weights.", "Export each model, and name the bundles."
        )
