"""Decodes one image file the way a viewer shows it."""

import io
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from pyro_vbc.data.limits import MAX_PIXELS
from pyro_vbc.errors import InputError, warn

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm"}
UNREADABLE_SUFFIXES = {".heic", ".heif", ".cr2", ".cr3", ".nef", ".arw", ".dng"}
_ORIENTATION = 0x0112
Scale = tuple[float, float]
"""The values of black and of white, in pictures of more than 8 bits."""
Framing = tuple[str, str, tuple[int, ...]]
"""timm's `crop_mode` ("center", "squash" or "border"), the interpolation, and a border's colour."""

# Pillow can unpack 64-bit floats, NumPy's default, but its table of TIFF layouts leaves them out.
TiffImagePlugin.OPEN_INFO.setdefault((b"II", 1, (3,), 1, (64,), ()), ("F", "F;64F"))


@dataclass(frozen=True)
class Embedded:
    """An image file's bytes, from a cell of a table."""

    place: str
    data: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.place

    def read_bytes(self) -> bytes:
        return self.data


def opened(path: Path | Embedded) -> Image.Image:
    return Image.open(io.BytesIO(path.data) if isinstance(path, Embedded) else path)


def is_picture(data: bytes) -> bool:
    try:
        return bool(Image.open(io.BytesIO(data)))
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def is_deep(mode: str) -> bool:
    return mode.startswith(("I", "F"))


def scale_of(pixels: Iterable[np.ndarray]) -> Scale | None:
    """One scale for a set's pictures of more than 8 bits. A usual one is kept if they use much of it."""
    pooled = np.concatenate([[], *pixels])
    if not len(pooled := pooled[np.isfinite(pooled)]):
        return None
    # A few hot pixels must not darken all the others.
    low, high = np.quantile(pooled, [0.001, 0.999]).tolist()
    low, high = (low, high) if low < high else (float(pooled.min()), float(pooled.max()))
    for white in (1.0, 255.0, 65535.0):
        if low >= 0 and high <= white and (high - low > white / 4 or low == high):
            return 0.0, white
    margin = (high - low) / 10 or 1.0
    return low - margin, high + margin


def open_picture(
    path: Path | Embedded, at_least: int | None = None, scale: Scale | None = None
) -> Image.Image:
    """Upright, opaque and 8-bit, in mode L or RGB. A JPEG may come reduced, to no less than `at_least`."""
    return _decoded(path, at_least, lambda image: as_shown(image, scale))


def deep_pixels(path: Path | Embedded) -> np.ndarray:
    return _decoded(path, None, some_pixels)


def some_pixels(image: Image.Image) -> np.ndarray:
    values = _measured(image).ravel()
    return values[:: len(values) // 5000 + 1].copy()


def _measured(image: Image.Image) -> np.ndarray:
    """A deep picture's values, with NaN for the usual marks of no data and for the one in GDAL's tag."""
    values, marks = np.array(image, np.float32), [-9999.0, -32768.0]
    with suppress(ValueError):
        marks.append(float(getattr(image, "tag_v2", {}).get(42113, "nan")))
    values[np.isin(values, marks) | (np.abs(values) > 1e30)] = np.nan
    return values


def _decoded(path: Path | Embedded, at_least: int | None, convert: Callable[[Image.Image], Any]) -> Any:
    try:
        with opened(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (2 * at_least, 2 * at_least))
            cut = not is_deep(image.mode) and any(
                ";16" in str(tile[3]) for tile in getattr(image, "tile", ())
            )
            image.load()
            if cut and np.asarray(image.convert("RGB")).max() < 16:
                warn("some 16-bit colour pictures are so dim that they read as black: save them brighter")
            return convert(image)
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels: scale it down") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        tiff = str(path).lower().endswith((".tif", ".tiff")) and isinstance(error, UnidentifiedImageError)
        hint = "; a TIFF of floats must have one channel, of 32 or 64 bits" * tiff
        raise InputError(f"{path} is not a readable image ({error}): replace or remove it{hint}") from error


def as_shown(image: Image.Image, scale: Scale | None = None) -> Image.Image:
    if scale and is_deep(image.mode):
        exif, image = image.getexif(), Image.fromarray(np.nan_to_num(_measured(image), nan=scale[0]))
        image.getexif()[_ORIENTATION] = exif.get(_ORIENTATION, 1)
    image = ImageOps.exif_transpose(image)
    if is_deep(image.mode):
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        black, white = scale or (0, 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255)
        pixels = ((values.clip(black, white) - black) * (255 / (white - black))).round().astype(np.uint8)
        if values.min() < values.max() and pixels.min() == pixels.max():
            warn(f"some pictures come out all one shade on the run's scale, from {black:g} to {white:g}")
        return Image.fromarray(pixels)
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(page, image.convert("RGBA")).convert(
            "L" if image.mode == "LA" else "RGB"
        )
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def fitted(
    image: Image.Image, shape: tuple[int, int, int], keep: float = 1.0, framing: Framing | None = None
) -> np.ndarray:
    """Scaled and centre-cropped to [height, width, channels]. The crop keeps the share `keep` of a side."""
    height, width, channels = shape
    mode, interpolation, colour = framing or ("center", "bicubic", ())
    image, method = image.convert("L" if channels == 1 else "RGB"), Image.Resampling[interpolation.upper()]
    if mode != "center":
        size = round(width / keep), round(height / keep)
        fill = tuple(colour)[:channels]
        image = image.resize(size, method) if mode == "squash" else ImageOps.pad(image, size, method, fill)
    if image.size != (width, height) or keep < 1:
        image = ImageOps.fit(image, (width, height), method, bleed=(1 - keep) / 2)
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
