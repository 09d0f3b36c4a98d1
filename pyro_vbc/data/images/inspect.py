"""What a whole set of pictures says through its files' headers: colour, depth and pages."""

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

_SAMPLE = 200
_ONE_PAGE = {".jpg", ".jpeg", ".jfif", ".bmp", ".png", ".ppm", ".pgm"}


def modes(files: ImageFiles) -> list[str]:
    return [_peek(path, lambda image: image.mode) or "L" for path in files.paths]


def are_photos(inputs: object) -> bool:
    """Whether they are files or PIL images of 8 bits, most of them 100 pixels or more on each side."""

    def is_photo(image: Image.Image) -> bool:
        return min(image.size) >= 100 and not decode.is_deep(image.mode)

    if not isinstance(inputs, ImageFiles | DatasetItems):
        return False
    some = inputs[subsample_evenly(np.arange(len(inputs)), 64)]
    if isinstance(some, ImageFiles):
        return bool(np.mean([bool(_peek(path, is_photo)) for path in some.paths]) > 0.5)
    items = map(some.item, range(len(some)))
    return bool(np.mean([isinstance(item, Image.Image) and is_photo(item) for item in items]) > 0.5)


def has_colour(mode: str) -> bool:
    return mode not in ("1", "L", "LA") and not decode.is_deep(mode)


def file_scale(files: ImageFiles, own_modes: list[str]) -> Scale | None:
    chosen = _deep(own_modes)
    return decode.scale_of(map(decode.deep_pixels, files[chosen].paths)) if len(chosen) else None


def item_scale(items: DatasetItems) -> Scale | None:
    if not isinstance(items.item(0), Image.Image):
        return None
    images = [items.item(i) for i in subsample_evenly(np.arange(len(items)), 64)]
    return decode.scale_of(decode.some_pixels(images[i]) for i in _deep([own.mode for own in images]))


def _deep(own_modes: list[str]) -> np.ndarray:
    """Those to take a scale from. Among 8-bit pictures, 16-bit ones stay as a viewer shows them."""
    deep = np.flatnonzero(list(map(decode.is_deep, own_modes)))
    return subsample_evenly(deep, _SAMPLE) if "F" in own_modes or len(deep) > len(own_modes) / 2 else deep[:0]


def warn_of_pages(files: ImageFiles) -> None:
    may = (path for path in files.paths if isinstance(path, Embedded) or path.suffix.lower() not in _ONE_PAGE)
    # The second picture of a camera's JPEG is only a preview.
    if paged := [
        p for p in may if _peek(p, lambda own: own.format != "MPO" and getattr(own, "is_animated", False))
    ]:
        warn(
            f"{len(paged)} files have several pages or frames, of which only the first is read: "
            + listing(paged, 3)
        )


def _peek(path: Path | Embedded, look: Callable[[Image.Image], Any]) -> Any:
    try:
        with decode.opened(path) as image:
            return look(image)
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError):
        return None  # decoding names the file
