"""An image's colours in sRGB, by its ICC profile, as a viewer shows them."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms


def in_srgb(image: Image.Image) -> Image.Image:
    """For an image without alpha. The result has no profile, so it cannot be converted twice."""
    profile = image.info.get("icc_profile")
    if not profile:
        return image if image.mode == "RGB" else image.convert("RGB")
    own = image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")
    transform = _to_srgb(profile, own.mode)
    shown = transform.apply(own) if transform else own.convert("RGB")
    shown.info = {key: value for key, value in image.info.items() if key != "icc_profile"}
    return shown


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for one of sRGB's own many profiles, which would cost time and change nothing.

    None too for one that is broken, or is for other colours than the image has. Viewers pass over those.
    """
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colours = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)).convert(
        mode
    )
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
