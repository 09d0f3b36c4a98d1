"""Decodes one image file the way a viewer shows it."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pyro_vbc.data.limits import MAX_PIXELS
from pyro_vbc.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm"}
UNREADABLE_SUFFIXES = {".heic", ".heif", ".cr2", ".cr3", ".nef", ".arw", ".dng"}


def open_picture(path: Path, at_least: int | None = None) -> Image.Image:
    """Upright, opaque and 8-bit, in mode L or RGB. A JPEG may come reduced, to no less than `at_least`."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (2 * at_least, 2 * at_least))
            image.load()
            return as_shown(image)
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels: scale it down") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a readable image ({error}): replace or remove it") from error


def as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(page, image.convert("RGBA")).convert(
            "L" if image.mode == "LA" else "RGB"
        )
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def fitted(image: Image.Image, shape: tuple[int, int, int], keep: float = 1.0) -> np.ndarray:
    """Scaled and centre-cropped to [height, width, channels]. The crop keeps the share `keep` of a side."""
    height, width, channels = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height) or keep < 1:
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC, bleed=(1 - keep) / 2)
    return np.asarray(image).reshape(shape)


def random_crop(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """ImageNet's training crop: 8% to 100% of the area, with sides in a ratio of at most 4:3."""
    for _ in range(10):
        area = image.width * image.height * rng.uniform(0.08, 1)
        ratio = math.exp(rng.uniform(-1, 1) * math.log(4 / 3))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= image.width and 0 < height <= image.height:
            left, top = (int(rng.integers(room + 1)) for room in (image.width - width, image.height - height))
            return image.crop((left, top, left + width, top + height))
    return image
