"""Decodes one image file the way a viewer shows it.

An image is called deep if it has more than 8 bits per pixel in one channel of integers or floats.
"""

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
_EXIF_ORIENTATION_TAG = 0x0112
_GDAL_NO_DATA_TAG = 42113
Scale = tuple[float, float]
"""The values of black and of white in deep images."""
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
    """Opens an image, and reads only its header."""
    return Image.open(io.BytesIO(path.data) if isinstance(path, Embedded) else path)


def is_picture(data: bytes) -> bool:
    try:
        return bool(Image.open(io.BytesIO(data)))
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def is_deep(mode: str) -> bool:
    return mode.startswith(("I", "F"))


def scale_of(pixels: Iterable[np.ndarray]) -> Scale | None:
    """One scale for all the deep images of a data set, from samples of their pixels.

    A standard scale, from 0 to 1, 255 or 65535, is chosen if the pixels span over a quarter of it.
    """
    pooled = np.concatenate([[], *pixels])
    pooled = pooled[np.isfinite(pooled)]
    if not len(pooled):
        return None
    # A few hot pixels must not darken all the others.
    low, high = np.quantile(pooled, [0.001, 0.999]).tolist()
    if low >= high:
        low, high = float(pooled.min()), float(pooled.max())
    for white in (1.0, 255.0, 65535.0):
        if low >= 0 and high <= white and (high - low > white / 4 or low == high):
            return 0.0, white
    margin = (high - low) / 10 or 1.0
    return low - margin, high + margin


def open_picture(
    path: Path | Embedded, at_least: int | None = None, scale: Scale | None = None
) -> Image.Image:
    """Decodes a file as `as_shown` does. A JPEG may be shrunk for speed, to sides of `at_least` or more."""
    return _decode(path, at_least, lambda image: as_shown(image, scale))


def sample_file_pixels(path: Path | Embedded) -> np.ndarray:
    return _decode(path, None, sample_pixels)


def sample_pixels(image: Image.Image) -> np.ndarray:
    """Up to 5,000 evenly spaced values of a deep image."""
    values = _values_with_gaps(image).ravel()
    return values[:: len(values) // 5000 + 1].copy()


def _values_with_gaps(image: Image.Image) -> np.ndarray:
    """A deep image's values, with NaN for the usual no-data values and for the one in GDAL's tag."""
    values = np.array(image, np.float32)
    no_data = [-9999.0, -32768.0]
    with suppress(ValueError):
        no_data.append(float(getattr(image, "tag_v2", {}).get(_GDAL_NO_DATA_TAG, "nan")))
    values[np.isin(values, no_data) | (np.abs(values) > 1e30)] = np.nan
    return values


def _decode(path: Path | Embedded, at_least: int | None, convert: Callable[[Image.Image], Any]) -> Any:
    """Loads an image and returns `convert` of it. A failure becomes an InputError that names the file."""
    try:
        with opened(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (2 * at_least, 2 * at_least))
            # Pillow keeps only the high byte of 16-bit colour. The tiles show the depth until the load.
            loses_low_byte = not is_deep(image.mode) and any(
                ";16" in str(tile[3]) for tile in getattr(image, "tile", ())
            )
            image.load()
            if loses_low_byte and 0 < np.asarray(image.convert("RGB")).max() < 16:
                raise InputError(
                    f"{path} has 16-bit colour and uses at most 12 of those bits, so it would read as black: "
                    "scale the pictures to the whole range, or save them with 8 bits"
                )
            return convert(image)
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels: scale it down") from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        message = f"{path} is not a readable image ({error}): replace or remove it"
        if str(path).lower().endswith((".tif", ".tiff")) and isinstance(error, UnidentifiedImageError):
            message += "; a TIFF of floats must have one channel, of 32 or 64 bits"
        raise InputError(message) from error


def as_shown(image: Image.Image, scale: Scale | None = None) -> Image.Image:
    """The image as a viewer shows it: upright, opaque and 8-bit, in mode L or RGB."""
    if scale and is_deep(image.mode):
        # Pixels without data become black. The new image must inherit the orientation.
        orientation = image.getexif().get(_EXIF_ORIENTATION_TAG, 1)
        image = Image.fromarray(np.nan_to_num(_values_with_gaps(image), nan=scale[0]))
        image.getexif()[_EXIF_ORIENTATION_TAG] = orientation
    image = ImageOps.exif_transpose(image)
    if is_deep(image.mode):
        return _to_8_bits(image, scale)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        opaque = Image.alpha_composite(background, image.convert("RGBA"))
        return opaque.convert("L" if image.mode == "LA" else "RGB")
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def _to_8_bits(image: Image.Image, scale: Scale | None) -> Image.Image:
    """Rescales a deep image. Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if scale:
        black, white = scale
    elif image.mode != "F":
        black, white = 0, 65535
    elif values.max() <= 1:
        black, white = 0, 1
    else:
        black, white = 0, 255
    pixels = ((values.clip(black, white) - black) * (255 / (white - black))).round().astype(np.uint8)
    if values.min() < values.max() and pixels.min() == pixels.max():
        warn(f"some pictures come out all one shade on the run's scale, from {black:g} to {white:g}")
    return Image.fromarray(pixels)


def resize_and_crop(
    image: Image.Image, shape: tuple[int, int, int], keep: float = 1.0, framing: Framing | None = None
) -> np.ndarray:
    """Scales and centre-crops an image to `shape`, [H, W, C]. The crop keeps the share `keep` of a side."""
    height, width, channels = shape
    crop_mode, interpolation, border_colour = framing or ("center", "bicubic", ())
    method = Image.Resampling[interpolation.upper()]
    image = image.convert("L" if channels == 1 else "RGB")
    size_before_crop = round(width / keep), round(height / keep)
    if crop_mode == "squash":
        image = image.resize(size_before_crop, method)
    elif crop_mode != "center":
        image = ImageOps.pad(image, size_before_crop, method, tuple(border_colour)[:channels])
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
            left = int(rng.integers(image.width - width + 1))
            top = int(rng.integers(image.height - height + 1))
            return image.crop((left, top, left + width, top + height))
    return image
