"""Encodes image files, arrays and datasets as rows of one size and one pixel scale."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from joblib import cpu_count
from PIL import Image
from scipy import sparse

from pyro_vbc.data.examples import DatasetItems, ImageFiles, Inputs, Table
from pyro_vbc.data.images import inspect
from pyro_vbc.data.images.decode import Framing, Scale, open_picture, random_crop, resize_and_crop
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing, Schema
from pyro_vbc.errors import InputError, warn

CACHE_BYTES = 1 << 30
"""Decoded training images stay in memory up to this size. Larger sets stream from disk."""
Shape = tuple[int, int, int]
"""Height, width and channels."""


@dataclass(frozen=True)
class ImageSchema(Schema):
    """The size and pixel scale to which every image is converted."""

    kind = "images"

    height: int
    width: int
    channels: int
    white: float | None = 255.0
    """The value of white in the training arrays. None if those arrays were already normalised."""
    keep: float = 1.0
    """The share of a photo's shorter side that the centre crop keeps."""
    scale: Scale | None = None
    """Black and white in images of more than 8 bits. With None, each is read as a viewer shows it."""
    framing: Framing | None = None
    """How a pretrained backbone crops its images. If set, arrays of another size are cropped like files."""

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
            shapes = _sample_file_shapes(inputs, modes, max(largest, size or 0), scale)
        else:
            if isinstance(inputs, DatasetItems):
                scale = inspect.item_scale(inputs)
                inputs = replace(inputs, scale=scale)
            arrays = _sample_arrays(inputs)
            shapes = [_shape_without_alpha(array) for array in arrays]
            white = _guess_white(arrays)

        height, width, channels = (max(sizes) for sizes in zip(*shapes, strict=True))
        if not white or channels not in (1, 3):  # only ordinary pixels can be cropped by Pillow
            framing = None
        share_one_size = len({shape[:2] for shape in shapes}) == 1
        framing_allows_size = height == width or not framing or framing[0] == "center"
        if size is None and share_one_size and framing_allows_size and max(height, width) <= largest:
            return cls(height, width, channels, white, scale=scale, framing=framing)

        median_shorter_side = int(np.median([min(shape[:2]) for shape in shapes]))
        side = size or min(largest, max(8, median_shorter_side))
        if not framing and not isinstance(inputs, ImageFiles):
            keep = 1.0
        return cls(side, side, channels, white, keep, scale, framing)

    @property
    def shape(self) -> Shape:
        return self.height, self.width, self.channels

    def summary(self) -> list[str]:
        channels = "channels" if self.channels > 1 else "channel"
        scale = ", black at {:g} and white at {:g}".format(*self.scale) if self.scale else ""
        return [f"images: {self.height}×{self.width}, {self.channels} {channels}{scale}"]

    def encode(self, inputs: Inputs, missing: Missing | None = None, check_first: bool = False) -> Rows:
        if isinstance(inputs, Table) and inputs.is_matrix:
            inputs = inputs.frame.to_numpy(float, na_value=np.nan)
        if isinstance(inputs, Table) or sparse.issparse(inputs):
            raise InputError(
                "the model was trained on images, and this is a table with no column of image files; "
                "--images names the folder of the pictures that it lists"
            )
        if isinstance(inputs, ImageFiles):
            return self._encode_files(inputs, check_first)
        if isinstance(inputs, DatasetItems):
            items = replace(inputs, scale=self.scale)
            return Rows(len(items), lambda rows: self._encode_items(items[rows]), on_disk=True)
        if inputs.ndim == 2:
            if self.channels != 1 or inputs.shape[1] != self.height * self.width:
                raise InputError(
                    f"the model was trained on {self.summary()[0]}; got rows of {inputs.shape[1]} numbers"
                )
            inputs = inputs.reshape(-1, *self.shape)
        images = _channels_last(inputs, self.shape)
        whites = self._whites(images)
        return Rows(len(images), lambda rows: self._encode_arrays(images[rows], whites[rows]))

    def _encode_files(self, files: ImageFiles, check_first: bool) -> Rows:
        if self.white is None:
            raise InputError(
                "the model was trained on normalised arrays, so it cannot read files: pass such arrays"
            )
        inspect.warn_of_pages(files)
        positions = np.arange(len(files))
        longest_side = max(self.shape)

        def centre_crop(row: int) -> np.ndarray:
            image = open_picture(files.paths[row], longest_side, self.scale)
            return resize_and_crop(image, self.shape, self.keep, self.framing)

        def random_crops(rows: np.ndarray, seed: int) -> np.ndarray:
            def crop_row(row: int) -> np.ndarray:
                image = open_picture(files.paths[row], None, self.scale)
                crop = random_crop(image, np.random.default_rng([seed, row]))
                resized = crop.resize((self.width, self.height), Image.Resampling.BILINEAR)
                return resize_and_crop(resized, self.shape)

            return self._decode_rows(crop_row, rows)

        if check_first and len(files) * np.prod(self.shape) <= CACHE_BYTES:
            cache = self._decode_rows(centre_crop, positions)
            return Rows(len(files), cache.__getitem__, random_crops)
        if check_first:
            for chunk in np.array_split(positions, len(files) // 256 + 1):
                self._decode_rows(centre_crop, chunk)
        return Rows(
            len(files),
            lambda rows: self._decode_rows(centre_crop, positions[rows]),
            random_crops,
            on_disk=True,
        )

    def _decode_rows(self, decode: Callable[[int], np.ndarray], rows: np.ndarray) -> np.ndarray:
        """Calls `decode` on each row in a pool of threads, and returns uint8 [B, H, W, C]."""
        images = np.empty((len(rows), *self.shape), np.uint8)

        def decode_chunk(positions: np.ndarray) -> None:
            for position in positions:
                images[position] = decode(rows[position])

        # Pillow releases the GIL while it decodes, but threads do not pay for tiny images.
        workers = min(cpu_count(), 16) if self.height * self.width > 32 * 32 else 1
        # Even a small batch has a chunk for each thread.
        chunks = np.array_split(np.arange(len(rows)), max(min(workers, len(rows)), len(rows) // 16 + 1))
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(decode_chunk, chunks))
        return images

    def _encode_items(self, items: DatasetItems) -> np.ndarray:
        images = [_channels_last(items.input(i)[None], self.shape) for i in range(len(items))]
        encoded = [
            self._encode_arrays(image, self._whites(image, int(index)))
            for image, index in zip(images, items.indices, strict=True)
        ]
        if len({image.dtype for image in encoded}) > 1:
            encoded = [image / np.float32(255) if image.dtype == np.uint8 else image for image in encoded]
        return np.concatenate(encoded)

    def _whites(self, images: np.ndarray, first_row: int = 0) -> np.ndarray:
        """[N], each image's value of white. It is that of training, unless that image clearly has another."""
        if images.dtype == np.uint8:
            if self.white is None:
                raise InputError("the model was trained on normalised floats, and these images are uint8")
            return np.full(len(images), 255, np.float32)
        low, high = _value_ranges(images, first_row)
        whites = np.full(len(images), self.white or 1, np.float32)
        if self.white == 1:
            are_bytes = _hold_integers(images, among=high > 1)
            whites[are_bytes] = 255
            if (high[~are_bytes] > 16).any():
                warn(f"the images reach {high.max():.3g}, and the model was trained on pixels from 0 to 1")
        elif self.white is not None:
            # Noise added to pixels from 0 to 1 overshoots a little.
            is_small = (low > -0.999) & (high <= 2)
            is_unit = is_small & ~_hold_integers(images, among=is_small & (high != 1))
            whites[is_unit] = 1
            if (~is_unit & (low < 0) & (high <= 16)).any():
                raise InputError(
                    f"the images run from {low.min():.3g} to {high.max():.3g}, as if already normalised: "
                    "pass pixels, as in training"
                )
        if self.white is not None and images.dtype == np.uint16:
            whites[high > 255] = 65535
        return whites

    def _encode_arrays(self, images: np.ndarray, whites: np.ndarray) -> np.ndarray:
        """Converts images [B, H, W, C] to the schema's shape, as uint8 or as floats with white at 1."""
        if images.shape[1:] == self.shape and images.dtype == np.uint8:
            return images
        images = self._convert_channels(images.astype(np.float32) / whites[:, None, None, None])
        if images.shape[1:3] == (self.height, self.width):
            return images
        return self._resize_with_pillow(images) if self.framing else self._resize_with_torch(images)

    def _convert_channels(self, images: np.ndarray) -> np.ndarray:
        if images.shape[3] == 4 and self.channels != 4:
            alpha = images[..., 3:]
            images = images[..., :3] * alpha + (1 - alpha)  # on a white background
        channels = images.shape[3]
        if channels == 3 and self.channels == 1:
            return images @ np.array([[0.299], [0.587], [0.114]], np.float32)  # luma, as in Pillow's mode L
        if channels == 1:
            return images.repeat(self.channels, 3)
        if channels != self.channels:
            raise InputError(
                f"the model was trained on {self.channels} channels, and these images have {channels}"
            )
        return images

    def _resize_with_pillow(self, images: np.ndarray) -> np.ndarray:
        """Resizes and crops float images exactly as files are, and returns uint8."""
        pixels = (255 * images.clip(0, 1)).round().astype(np.uint8)
        pictures = map(Image.fromarray, pixels[..., 0] if self.channels == 1 else pixels)
        return np.stack(
            [resize_and_crop(picture, self.shape, self.keep, self.framing) for picture in pictures]
        )

    def _resize_with_torch(self, images: np.ndarray) -> np.ndarray:
        """Scales float images until they cover the schema's size, and crops the centre."""
        zoom = max(self.height / images.shape[1], self.width / images.shape[2])
        height = max(self.height, round(images.shape[1] * zoom))
        width = max(self.width, round(images.shape[2] * zoom))
        scaled = torch.nn.functional.interpolate(
            torch.from_numpy(images).permute(0, 3, 1, 2), (height, width), mode="bilinear", antialias=True
        )
        top = (height - self.height) // 2
        left = (width - self.width) // 2
        return scaled[:, :, top : top + self.height, left : left + self.width].permute(0, 2, 3, 1).numpy()


def _sample_file_shapes(
    files: ImageFiles, modes: list[str], at_least: int, scale: Scale | None
) -> list[Shape]:
    """The shapes of up to 64 evenly spaced files. One shape has 3 channels if any file is in colour."""
    sample = files[np.unique(np.linspace(0, len(files) - 1, 64).astype(int))]
    images = (open_picture(path, at_least, scale) for path in sample.paths)
    shapes = [(image.height, image.width, len(image.getbands())) for image in images]
    if max(shape[2] for shape in shapes) == 1 and any(map(inspect.has_colour, modes)):
        shapes[0] = (*shapes[0][:2], 3)
    return shapes


def _sample_arrays(inputs: Inputs) -> list[np.ndarray]:
    """Arrays [n, H, W, C]: one for each of 64 items of a dataset, or else the whole input."""
    if isinstance(inputs, DatasetItems):
        arrays = [inputs.input(i)[None] for i in np.linspace(0, len(inputs) - 1, 64).astype(int)]
    else:
        arrays = [np.asarray(inputs)]
    return [_channels_last(array, None) for array in arrays]


def _shape_without_alpha(images: np.ndarray) -> Shape:
    """A fourth channel of uint8 is taken for transparency."""
    _, height, width, channels = images.shape
    if channels == 4 and images.dtype == np.uint8:
        channels = 3
    return height, width, channels


def _value_ranges(images: np.ndarray, first_row: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Each image's lowest and highest value. NaN and infinity are refused, with rows from `first_row`."""
    low, high = images.min((1, 2, 3)).astype(float), images.max((1, 2, 3)).astype(float)
    is_finite = (np.abs(low) < 1e30) & (np.abs(high) < 1e30)
    if not is_finite.all():
        raise InputError(
            f"image {first_row + is_finite.argmin()} holds NaN or infinity: correct or remove it"
        )
    return low, high


def _hold_integers(images: np.ndarray, among: np.ndarray) -> np.ndarray:
    """[N] booleans that mark the images with only whole numbers. Only those that `among` marks are read."""
    if images.dtype.kind != "f":
        return among
    marks = among.copy()
    for row in np.flatnonzero(among):
        marks[row] = (images[row] == images[row].round()).all()
    return marks


def _guess_white(arrays: Sequence[np.ndarray]) -> float | None:
    """The value of white in the training arrays, or None if their range is not that of pixels."""
    if arrays[0].dtype == np.uint8:
        return 255.0
    low = min(float(np.nanmin(array)) for array in arrays)
    high = max(float(np.nanmax(array)) for array in arrays)
    if low < 0 or high > 65535:
        return None
    if high <= 2:
        return 1.0
    return 255.0 if high <= 255 else 65535.0


def _channels_last(images: np.ndarray, trained_shape: Shape | None) -> np.ndarray:
    """Converts [N, H, W], [N, H, W, C] or [N, C, H, W] to [N, H, W, C]."""
    if images.ndim == 3:
        if trained_shape and _is_one_colour_image(images.shape, trained_shape):
            raise InputError(f"the shape {images.shape} looks like one colour image: pass image[None]")
        return images[..., None]
    if images.ndim != 4:
        raise InputError(
            f"expected images [N, H, W] or with a channel axis, and got the shape {images.shape}"
        )
    return images if _has_channels_last(images.shape, trained_shape) else images.transpose(0, 2, 3, 1)


def _is_one_colour_image(shape: tuple[int, ...], trained_shape: Shape) -> bool:
    """Whether an array of three axes is more likely one colour image than a batch of grey images."""
    height, width, channels = trained_shape
    return channels > 1 and (shape[2] in (3, 4) or shape == (channels, height, width))


def _has_channels_last(shape: tuple[int, ...], trained_shape: Shape | None) -> bool:
    """Tells [N, H, W, C] from [N, C, H, W]. Each clue is tried only if the ones before it do not decide."""
    _, first, middle, last = shape
    may_be_last = (first, middle, last) == trained_shape
    may_be_first = (middle, last, first) == trained_shape
    if may_be_last == may_be_first:
        may_be_last = last in (1, 3, 4)
        may_be_first = first in (1, 3, 4)
    if not may_be_last and not may_be_first:
        # With many spectral bands, the two equal axes are taken for the height and the width.
        may_be_last = first == middle
        may_be_first = middle == last
    if may_be_last and may_be_first and first != last and 1 in (first, last):
        return last == 1
    if may_be_last == may_be_first:
        raise InputError(f"cannot tell which axis of the shape {shape} holds the channels: use larger images")
    return may_be_last
