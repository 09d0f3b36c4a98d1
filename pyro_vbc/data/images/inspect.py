"""Inspects a whole set of images for colour, bit depth and extra pages, mostly from the files' headers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pyro_vbc.data.examples import DatasetItems, ImageFiles
from pyro_vbc.data.images import decode
from pyro_vbc.data.images.decode import Embedded, Scale
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.errors import listing, warn

_MAX_SCALE_FILES = 200
_SINGLE_PAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".bmp", ".png", ".ppm", ".pgm"}


def modes(files: ImageFiles) -> list[str]:
    """Each file's Pillow mode. An unreadable file counts as grey."""
    return [_read_header(path, lambda image: image.mode) or "L" for path in files.paths]


def are_photos(inputs: object) -> bool:
    """Whether the inputs are files or PIL images, mostly of 8 bits and at least 100 pixels on each side."""

    def is_photo(image: Image.Image) -> bool:
        return min(image.size) >= 100 and not decode.is_deep(image.mode)

    if not isinstance(inputs, ImageFiles | DatasetItems):
        return False
    sample = inputs[subsample_evenly(np.arange(len(inputs)), 64)]
    if isinstance(sample, ImageFiles):
        return bool(np.mean([bool(_read_header(path, is_photo)) for path in sample.paths]) > 0.5)
    items = map(sample.item, range(len(sample)))
    return bool(np.mean([isinstance(item, Image.Image) and is_photo(item) for item in items]) > 0.5)


def has_colour(mode: str) -> bool:
    return mode not in ("1", "L", "LA") and not decode.is_deep(mode)


def file_scale(files: ImageFiles, image_modes: list[str]) -> Scale | None:
    """The values of black and white in the deep images among the files, if they need a shared scale."""
    chosen = _images_for_scale(image_modes)
    if not len(chosen):
        return None
    return decode.scale_of(map(decode.sample_file_pixels, files[chosen].paths))


def item_scale(items: DatasetItems) -> Scale | None:
    """Like `file_scale`, for a dataset of PIL images."""
    if not isinstance(items.item(0), Image.Image):
        return None
    images = [items.item(i) for i in subsample_evenly(np.arange(len(items)), 64)]
    chosen = _images_for_scale([image.mode for image in images])
    return decode.scale_of(decode.sample_pixels(images[i]) for i in chosen)


def _images_for_scale(image_modes: list[str]) -> np.ndarray:
    """The positions of the images to estimate a scale from.

    There are none if 16-bit images are a minority among 8-bit images. Those stay as a viewer shows them.
    """
    deep = np.flatnonzero([decode.is_deep(mode) for mode in image_modes])
    if "F" in image_modes or len(deep) > len(image_modes) / 2:
        return subsample_evenly(deep, _MAX_SCALE_FILES)
    return deep[:0]


def warn_of_pages(files: ImageFiles) -> None:
    multi_page = [path for path in files.paths if _has_several_pages(path)]
    if multi_page:
        warn(
            f"{len(multi_page)} files have several pages or frames, of which only the first is read: "
            + listing(multi_page, 3)
        )


def _has_several_pages(path: Path | Embedded) -> bool:
    if not isinstance(path, Embedded) and path.suffix.lower() in _SINGLE_PAGE_SUFFIXES:
        return False
    # The second picture of a camera's JPEG (format MPO) is only a preview.
    return bool(
        _read_header(path, lambda image: image.format != "MPO" and getattr(image, "is_animated", False))
    )


def _read_header(path: Path | Embedded, read: Callable[[Image.Image], Any]) -> Any:
    """Calls `read` on the image without decoding its pixels. An unreadable file gives None."""
    try:
        with decode.opened(path) as image:
            return read(image)
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError):
        return None  # the error is reported later, when the file is decoded
