"""From what follows --data to examples: picks the reader."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from pyro_vbc.data.examples import Examples, ImageFiles, ReadOptions
from pyro_vbc.data.images import decode
from pyro_vbc.data.readers import arrays, folders, libsvm, named, tables
from pyro_vbc.data.readers.arff import read_arff
from pyro_vbc.data.readers.delimited import format_suffix
from pyro_vbc.data.readers.table_examples import table_examples
from pyro_vbc.errors import InputError


def read_part(source: str, part: str, reading: ReadOptions) -> Examples | None:
    """The "train" or the "test" part of a source. One that has no parts is all "train"."""
    path = Path(source).expanduser()
    if source in named.NAMES and not path.exists():
        return named.read_named(source, part)
    if not path.exists():
        raise InputError(f"{source} does not exist, and is not one of the data sets {', '.join(named.NAMES)}")
    if path.is_dir():
        return _read_directory(path, part, reading)
    suffix = format_suffix(path)
    if suffix in (".npz", ".npy"):
        return arrays.read_numpy(path, part, reading.classes)
    if part == "test":
        return None
    if suffix == ".arff":
        return read_arff(path, reading)
    if suffix in decode.SUFFIXES:
        return Examples(ImageFiles([path]), ids=np.array([path.name], dtype=object), name=str(path))
    if _is_table(path):
        return table_examples(tables.read_table(path, reading), reading, path.parent)
    return libsvm.read_libsvm(path, reading)


def _is_table(path: Path) -> bool:
    """Any file is, unless its suffix or its first lines say otherwise."""
    if not path.is_file():
        raise InputError(f"cannot read {path}: it is neither a file nor a folder")
    others = (".npz", ".npy", ".arff", *decode.SUFFIXES)
    return format_suffix(path) not in others and not libsvm.is_libsvm(path)


def _read_directory(path: Path, part: str, reading: ReadOptions) -> Examples | None:
    if arrays.idx_files(path):
        return arrays.read_idx_folder(path, part)
    if found := sorted(p for p in path.glob(f"*{part}.arff") if not folders.is_litter(p.name)):
        if len(found) > 1:
            raise InputError(f"{path} holds several sets ({', '.join(p.name for p in found)}): name one file")
        return read_arff(found[0], reading)
    folder = folders.part_folder(path, part, reading.labelled and not reading.may_lack_labels)
    return folders.read_folder(folder, reading.labelled, reading.may_lack_labels) if folder else None


def read_for_training(source: str, reading: ReadOptions) -> tuple[Examples, Examples | None]:
    """The training part and any test part. A source with only a test part is trained on as a whole."""
    train, test = read_part(source, "train", reading), read_part(source, "test", reading)
    train, test = (train, test) if train is not None else (_or_refuse(test, source), None)
    if reading.extras.keys() - train.extras.keys():
        raise InputError(f"--{next(iter(reading.extras))} names a column, and {source} is no table")
    return train, test


def read_for_testing(source: str, reading: ReadOptions) -> Examples:
    """The test part, or everything if there is none."""
    test = read_part(source, "test", reading)
    return test if test is not None else _or_refuse(read_part(source, "train", reading), source)


def stream_for_prediction(source: str, reading: ReadOptions) -> Iterator[Examples]:
    """Unlabelled examples in input order. A table comes in pieces, so its size does not matter."""
    path, reading = Path(source).expanduser(), replace(reading, labelled=False, ignore=())
    if path.is_file() and _is_table(path):
        start = 0
        for piece in tables.table_pieces(path, reading):
            examples = table_examples(piece, reading, path.parent)
            named_rows = isinstance(examples.inputs, ImageFiles)
            yield examples if named_rows else replace(examples, ids=examples.ids + start)
            start += len(examples)
    elif path.is_dir() and not arrays.idx_files(path) and not any(path.glob("*.arff")):
        yield folders.read_folder(path, labelled=False)
    else:
        yield read_for_testing(source, reading)


def _or_refuse(examples: Examples | None, source: str) -> Examples:
    if examples is None:
        raise InputError(f"found no data in {source}")
    return examples
