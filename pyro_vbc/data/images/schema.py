"""Image files, arrays and datasets -> rows of one size and one pixel scale."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from scipy import sparse

from pyro_vbc.data.examples import DatasetItems, ImageFiles, Inputs, Table
from pyro_vbc.data.images import inspect
from pyro_vbc.data.images.decode import Framing, Scale, fitted, open_picture, random_crop
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing, Schema
from pyro_vbc.errors import InputError, warn

CACHE_BYTES = 1 << 30
"""Decoded training images stay in memory up to this size. Larger sets stream from disk."""


@dataclass(frozen=True)
class ImageSchema(Schema):
    kind = "images"

    height: int
    width: int
    channels: int
    white: float | None = 255.0
    """The value of white in the training arrays; None if they were not pixels, but already normalised."""
    keep: float = 1.0
    """The share of a photo's shorter side that the centre crop keeps."""
    scale: Scale | None = None
    """Black and white in pictures of more than 8 bits. None means as a viewer shows each."""
    framing: Framing | None = None
    """A backbone's own. With it, arrays of another size are cropped as files are."""

    @classmethod
    def fit(
        cls, inputs: Inputs, size: int | None, largest: int, keep: float = 1.0, framing: Framing | None = None
    ) -> "ImageSchema":
        """Images keep their own size if they share one that is at most `largest`, unless `size` is given."""
        white: float | None = 255.0
        scale = None
        if isinstance(inputs, ImageFiles):
            modes = inspect.modes(inputs)
            scale = inspect.file_scale(inputs, modes)
            sample = inputs[np.unique(np.linspace(0, len(inputs) - 1, 64).astype(int))]
            pictures = (open_picture(path, max(largest, size or 0), scale) for path in sample.paths)
            shapes = [(p.height, p.width, len(p.getbands())) for p in pictures]
            if max(shape[2] for shape in shapes) == 1 and any(map(inspect.has_colour, modes)):
                shapes[0] = (*shapes[0][:2], 3)
        else:
            if isinstance(inputs, DatasetItems):
                inputs = replace(inputs, scale=(scale := inspect.item_scale(inputs)))
                arrays = [inputs.input(i)[None] for i in np.linspace(0, len(inputs) - 1, 64).astype(int)]
            else:
                arrays = [np.asarray(inputs)]
            arrays = [_channels_last(array, None) for array in arrays]
            shapes = [
                (a.shape[1], a.shape[2], 3 if a.shape[3] == 4 and a.dtype == np.uint8 else a.shape[3])
                for a in arrays
            ]
            white = _white(arrays)
        height, width, channels = (max(sizes) for sizes in zip(*shapes, strict=True))
        framing = framing if white and channels in (1, 3) else None
        alike = len({shape[:2] for shape in shapes}) == 1 and (
            height == width or not framing or framing[0] == "center"
        )
        if size is None and alike and max(height, width) <= largest:
            return cls(height, width, channels, white, scale=scale, framing=framing)
        side = size or min(largest, max(8, int(np.median([min(shape[:2]) for shape in shapes]))))
        return cls(
            side,
            side,
            channels,
            white,
            keep if framing or isinstance(inputs, ImageFiles) else 1.0,
            scale,
            framing,
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def summary(self) -> list[str]:
        scale = ", black at {:g} and white at {:g}".format(*self.scale) if self.scale else ""
        return [
            f"images: {self.height}×{self.width}, {self.channels} channel{'s' * (self.channels > 1)}{scale}"
        ]

    def encode(self, inputs: Inputs, missing: Missing | None = None, check_first: bool = False) -> Rows:
        if isinstance(inputs, Table) and inputs.is_matrix:
            inputs = inputs.frame.to_numpy(float, na_value=np.nan)
        if isinstance(inputs, Table) or sparse.issparse(inputs):
            raise InputError(
                "the model was trained on images, and this is a table with no column of image files; "
                "--images names the folder of the pictures that it lists"
            )
        if isinstance(inputs, ImageFiles):
            return self._file_rows(inputs, check_first)
        if isinstance(inputs, DatasetItems):
            items = replace(inputs, scale=self.scale)
            return Rows(len(items), lambda rows: self._items(items[rows]), on_disk=True)
        if inputs.ndim == 2:
            if self.channels != 1 or inputs.shape[1] != self.height * self.width:
                raise InputError(
                    f"the model was trained on {self.summary()[0]}; got rows of {inputs.shape[1]} numbers"
                )
            inputs = inputs.reshape(-1, *self.shape)
        images = _channels_last(inputs, self.shape)
        white = self._white_of(images)
        return Rows(len(images), lambda rows: self._conformed(images[rows], white))

    def _file_rows(self, files: ImageFiles, check_first: bool) -> Rows:
        if self.white is None:
            raise InputError(
                "the model was trained on normalised arrays, so it cannot read files: pass such arrays"
            )
        inspect.warn_of_pages(files)
        positions, side = np.arange(len(files)), max(self.shape)

        def whole(row: int) -> np.ndarray:
            return fitted(
                open_picture(files.paths[row], side, self.scale), self.shape, self.keep, self.framing
            )

        def crops(rows: np.ndarray, seed: int) -> np.ndarray:
            def one(row: int) -> np.ndarray:
                part = random_crop(
                    open_picture(files.paths[row], None, self.scale), np.random.default_rng([seed, row])
                )
                return fitted(part.resize((self.width, self.height), Image.Resampling.BILINEAR), self.shape)

            return self._decoded(one, rows)

        if check_first and len(files) * np.prod(self.shape) <= CACHE_BYTES:
            cache = self._decoded(whole, positions)
            return Rows(len(files), cache.__getitem__, crops)
        if check_first:
            for part in np.array_split(positions, len(files) // 256 + 1):
                self._decoded(whole, part)
        return Rows(len(files), lambda rows: self._decoded(whole, positions[rows]), crops, on_disk=True)

    def _decoded(self, decode: Callable[[int], np.ndarray], rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self.shape), np.uint8)

        def fill(places: np.ndarray) -> None:
            for place in places:
                images[place] = decode(rows[place])

        # Pillow frees the interpreter while it decodes, which pays only for pictures of some size.
        workers = min(os.cpu_count() or 1, 16) if self.height * self.width > 32 * 32 else 1
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(fill, np.array_split(np.arange(len(rows)), len(rows) // 16 + 1)))
        return images

    def _items(self, items: DatasetItems) -> np.ndarray:
        images = [_channels_last(items.input(i)[None], self.shape) for i in range(len(items))]
        whites = [
            self._white_of(image, int(index)) for image, index in zip(images, items.indices, strict=True)
        ]
        parts = [self._conformed(*pair) for pair in zip(images, whites, strict=True)]
        if len({part.dtype for part in parts}) > 1:
            parts = [part / np.float32(255) if part.dtype == np.uint8 else part for part in parts]
        return np.concatenate(parts)

    def _white_of(self, images: np.ndarray, first_row: int = 0) -> float:
        """What to divide by: the training arrays' white, unless these plainly have another."""
        low, high = _range(images, first_row)
        if self.white is None:
            if images.dtype == np.uint8:
                raise InputError("the model was trained on normalised floats, and these images are uint8")
            return 1.0
        if images.dtype == np.uint8:
            return 255.0
        if images.dtype == np.uint16 and high > 255:
            return 65535.0
        some = images[:: len(images) // 64 + 1]
        whole = images.dtype.kind in "iu" or bool((some == some.round()).all())
        if self.white == 1:
            if high > 16 and not whole:
                warn(f"the images reach {high:.3g}, and the model was trained on pixels from 0 to 1")
            return 255.0 if whole and high > 1 else 1.0
        # Noise added to pixels from 0 to 1 overshoots a little.
        if low > -0.999 and high <= 2 and (not whole or high == 1):
            return 1.0
        if high > 16 or low >= 0:
            return self.white
        raise InputError(
            f"the images run from {low:.3g} to {high:.3g}, as if already normalised: "
            "pass pixels, as in training"
        )

    def _conformed(self, images: np.ndarray, white: float) -> np.ndarray:
        """uint8, or floats with white at 1, in the schema's shape."""
        if images.shape[1:] == self.shape and images.dtype == np.uint8:
            return images
        x = images.astype(np.float32) / white
        if x.shape[3] == 4 != self.channels:
            x = x[..., :3] * x[..., 3:] + (1 - x[..., 3:])
        if (x.shape[3], self.channels) == (3, 1):
            x = x @ np.array([[0.299], [0.587], [0.114]], np.float32)
        elif x.shape[3] == 1:
            x = x.repeat(self.channels, 3)
        elif x.shape[3] != self.channels:
            raise InputError(
                f"the model was trained on {self.channels} channels, and these images have {x.shape[3]}"
            )
        if x.shape[1:3] == (self.height, self.width):
            return x
        if self.framing:
            pixels = (255 * x.clip(0, 1)).round().astype(np.uint8)
            pictures = map(Image.fromarray, pixels[..., 0] if self.channels == 1 else pixels)
            return np.stack([fitted(picture, self.shape, self.keep, self.framing) for picture in pictures])
        zoom = max(self.height / x.shape[1], self.width / x.shape[2])
        height, width = max(self.height, round(x.shape[1] * zoom)), max(self.width, round(x.shape[2] * zoom))
        scaled = torch.nn.functional.interpolate(
            torch.from_numpy(x).permute(0, 3, 1, 2), (height, width), mode="bilinear", antialias=True
        )
        top, left = (height - self.height) // 2, (width - self.width) // 2
        return scaled[:, :, top : top + self.height, left : left + self.width].permute(0, 2, 3, 1).numpy()


def _range(images: np.ndarray, first_row: int = 0) -> tuple[float, float]:
    low, high = float(images.min()), float(images.max())
    if not (abs(low) < 1e30 and abs(high) < 1e30):
        row = next(i for i, image in enumerate(images) if not (np.abs(image.astype(float)) < 1e30).all())
        raise InputError(f"image {first_row + row} holds NaN or infinity: correct or remove it")
    return low, high


def _white(arrays: Sequence[np.ndarray]) -> float | None:
    if arrays[0].dtype == np.uint8:
        return 255.0
    low = min(float(np.nanmin(array)) for array in arrays)
    high = max(float(np.nanmax(array)) for array in arrays)
    if low < 0 or high > 65535:
        return None
    return 1.0 if high <= 2 else 255.0 if high <= 255 else 65535.0


def _channels_last(images: np.ndarray, trained: tuple[int, int, int] | None) -> np.ndarray:
    """[N, H, W], [N, H, W, C] or [N, C, H, W] -> [N, H, W, C]."""
    if images.ndim == 3:
        if (
            trained
            and trained[2] > 1
            and (images.shape[2] in (3, 4) or images.shape == (trained[2], *trained[:2]))
        ):
            raise InputError(f"the shape {images.shape} looks like one colour image: pass image[None]")
        return images[..., None]
    if images.ndim != 4:
        raise InputError(
            f"expected images [N, H, W] or with a channel axis, and got the shape {images.shape}"
        )
    moved = images.transpose(0, 2, 3, 1)
    last, first = images.shape[1:] == trained, moved.shape[1:] == trained
    if last == first:
        last, first = images.shape[3] in (1, 3, 4), images.shape[1] in (1, 3, 4)
    if not last and not first:  # many bands: the two equal sides are the picture's
        last, first = images.shape[1] == images.shape[2], images.shape[2] == images.shape[3]
    if last and first and images.shape[1] != images.shape[3] and 1 in images.shape[1::2]:
        last, first = images.shape[3] == 1, images.shape[1] == 1
    if last == first:
        raise InputError(
            f"cannot tell which axis of the shape {images.shape} holds the channels: use larger images"
        )
    return images if last else moved
