"""The corruptions of "Benchmarking Neural Network Robustness to Common Corruptions and Perturbations"."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image

from pyro_vbc.errors import InputError, import_extra, listing, warn

KINDS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    *("snow", "frost", "fog", "spatter", "brightness", "contrast", "saturate"),
    *("elastic_transform", "pixelate", "jpeg_compression"),
)
SPARE = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
"""The benchmark's validation corruptions. The defaults were chosen on these, and are judged on the others."""
LEVELS = (1, 2, 3, 4, 5)
_SELF_SEEDED = ("impulse_noise", "glass_blur")
_LEAST_SIDE = 32
"""The library refuses smaller images."""


def corrupted(images: np.ndarray, kind: str, level: int) -> np.ndarray:
    """Corrupts uint8 images [N, H, W, 1 or 3] at ImageNet-C's strength, which is far above CIFAR-10-C's."""
    with warnings.catch_warnings(action="ignore"):
        library = import_extra("imagecorruptions", "corruptions", "--corruptions")
        result = np.empty_like(images)
        random_state = np.random.get_state()
        np.random.seed(KINDS.index(kind) * 10 + level)  # most kinds draw from the global generator
        try:
            for index, image in enumerate(images):
                result[index] = _corrupted_image(library, image, kind, level)
        finally:
            np.random.set_state(random_state)
    return result


def _corrupted_image(library: ModuleType, image: np.ndarray, kind: str, level: int) -> np.ndarray:
    """Enlarges one image [H, W, C] to a size that the library takes, corrupts it, and shrinks it again."""
    height, width, channels = image.shape
    # Whole-pixel zoom and padding can be undone exactly. Resampling would be a blur of its own.
    zoom = max(1, _LEAST_SIDE // min(height, width))
    top, left = (max(0, _LEAST_SIDE - zoom * side + 1) // 2 for side in (height, width))
    large = image.repeat(zoom, 0).repeat(zoom, 1).repeat(3 // channels, 2)
    large = np.pad(large, ((top, top), (left, left), (0, 0)), mode="edge")
    options = {"seed": int(np.random.randint(2**31))} if kind in _SELF_SEEDED else {}
    large = library.corrupt(large, severity=level, corruption_name=kind, **options)
    picture = Image.fromarray(large[top : top + zoom * height, left : left + zoom * width])
    picture = picture.reduce(zoom).convert("L" if channels == 1 else "RGB")
    return np.asarray(picture).reshape(image.shape)


def official_files(folder: Path) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """Reads CIFAR-10-C or CIFAR-100-C as (kind, level, images, label numbers).

    Each file holds one kind of corruption, in five equal blocks for the five levels.
    """
    kinds = [kind for kind in KINDS if (folder / f"{kind}.npy").is_file()]
    if not kinds or not (folder / "labels.npy").is_file():
        raise InputError(
            f"{folder} must hold labels.npy and files such as gaussian_noise.npy, as CIFAR-10-C does"
        )
    if len(kinds) < len(KINDS):
        warn(f"{folder} lacks {listing(sorted(set(KINDS) - set(kinds)))}: the means are over the rest")
    labels = _load(folder / "labels.npy")
    for kind in kinds:
        images = _load(folder / f"{kind}.npy")
        if images.ndim != 4 or len(images) != len(labels) or len(images) % len(LEVELS) or not len(images):
            raise InputError(
                f"{folder / kind}.npy has the shape {images.shape}, not 5 blocks for {len(labels)} labels"
            )
        for level, block in zip(LEVELS, np.split(np.arange(len(labels)), len(LEVELS)), strict=True):
            yield kind, level, images[block[0] : block[-1] + 1], labels[block]


def _load(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is cut short or is not a NumPy file ({error})") from error
