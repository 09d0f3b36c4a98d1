"""The corruptions of "Benchmarking Neural Network Robustness to Common Corruptions and Perturbations"."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from pyro_vbc.errors import InputError, import_extra, listing, warn

KINDS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    *("snow", "frost", "fog", "spatter", "brightness", "contrast", "saturate"),
    *("elastic_transform", "pixelate", "jpeg_compression"),
)
LEVELS = (1, 2, 3, 4, 5)
_SELF_SEEDED = ("impulse_noise", "glass_blur")
_LEAST_SIDE = 32
"""The library refuses smaller images."""


def corrupted(images: np.ndarray, kind: str, level: int) -> np.ndarray:
    """uint8 images [N, H, W, 1 or 3] at ImageNet-C's strength, which is much harsher than CIFAR-10-C's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library = import_extra("imagecorruptions", "corruptions", "--corruptions")
        height, width, channels = images.shape[1:]
        zoom = max(1.0, _LEAST_SIDE / min(height, width))
        result, state = np.empty_like(images), np.random.get_state()
        np.random.seed(KINDS.index(kind) * 10 + level)  # most kinds draw from the global generator
        try:
            for i, image in enumerate(images):
                picture = Image.fromarray(image.squeeze(2) if channels == 1 else image).convert("RGB")
                large = np.array(
                    picture.resize((round(width * zoom), round(height * zoom)), Image.Resampling.BILINEAR)
                )
                seed = {"seed": int(np.random.randint(2**31))} if kind in _SELF_SEEDED else {}
                picture = Image.fromarray(
                    library.corrupt(large, severity=level, corruption_name=kind, **seed)
                )
                picture = picture.resize((width, height), Image.Resampling.BILINEAR)
                result[i] = np.asarray(picture.convert("L" if channels == 1 else "RGB")).reshape(image.shape)
        finally:
            np.random.set_state(state)
    return result


def official_files(folder: Path) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """(kind, level, images, label numbers) from CIFAR-10-C or CIFAR-100-C: five equal blocks a file."""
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
