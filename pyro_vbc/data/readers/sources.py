"""Chooses the reader for a source: the file, folder or name of a data set that follows --data."""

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


def read_part(source: str, part: str, options: ReadOptions) -> Examples | None:
    """The "train" or the "test" part of a source. A source that has no parts is all "train"."""
    path = Path(source).expanduser()
    if source in named.NAMES and not path.exists():
        return named.read_named(source, part)
    if not path.exists():
        raise InputError(f"{source} does not exist, and is not one of the data sets {', '.join(named.NAMES)}")
    if path.is_dir():
        return _read_directory(path, part, options)
    suffix = format_suffix(path)
    if suffix in (".npz", ".npy"):
        return arrays.read_numpy(path, part, options.classes)
    if part == "test":
        return None
    if suffix == ".arff":
        return read_arff(path, options)
    if suffix in decode.SUFFIXES:
        return Examples(ImageFiles([path]), ids=np.array([path.name], dtype=object), name=str(path))
    if _is_table(path):
        return table_examples(tables.read_table(path, options), options, path.parent)
    return libsvm.read_libsvm(path, options)


def _is_table(path: Path) -> bool:
    """Every file is a table, unless its suffix or its first lines say otherwise."""
    if not path.is_file():
        raise InputError(f"cannot read {path}: it is neither a file nor a folder")
    other_suffixes = (".npz", ".npy", ".arff", *decode.SUFFIXES)
    return format_suffix(path) not in other_suffixes and not libsvm.is_libsvm(path)


def _read_directory(path: Path, part: str, options: ReadOptions) -> Examples | None:
    if arrays.idx_files(path):
        return arrays.read_idx_folder(path, part)
    arff_files = sorted(file for file in path.glob(f"*{part}.arff") if not folders.is_litter(file.name))
    if len(arff_files) > 1:
        names = ", ".join(file.name for file in arff_files)
        raise InputError(f"{path} holds several sets ({names}): name one file")
    if arff_files:
        return read_arff(arff_files[0], options)
    needs_labels = options.labelled and not options.may_lack_labels
    folder = folders.part_folder(path, part, needs_labels)
    return folders.read_folder(folder, options.labelled, options.may_lack_labels) if folder else None


def read_for_training(source: str, reading: ReadOptions) -> tuple[Examples, Examples | None]:
    """The training part and any test part. A source with only a test part is trained on as a whole."""
    train = read_part(source, "train", reading)
    test = read_part(source, "test", reading)
    if train is None:
        train = _require_data(test, source)
        test = None
    if reading.extras.keys() - train.extras.keys():
        raise InputError(f"--{next(iter(reading.extras))} names a column, and {source} is no table")
    return train, test


def read_for_testing(source: str, options: ReadOptions) -> Examples:
    """The test part, or everything if there is none."""
    test = read_part(source, "test", options)
    return test if test is not None else _require_data(read_part(source, "train", options), source)


def stream_for_prediction(source: str, options: ReadOptions) -> Iterator[Examples]:
    """Unlabelled examples in input order. A table comes in pieces, so its size does not matter."""
    path = Path(source).expanduser()
    options = replace(options, labelled=False, ignore=())
    if path.is_file() and _is_table(path):
        start = 0
        for piece in tables.table_pieces(path, options):
            examples = table_examples(piece, options, path.parent)
            has_file_names = isinstance(examples.inputs, ImageFiles)
            yield examples if has_file_names else replace(examples, ids=examples.ids + start)
            start += len(examples)
    elif path.is_dir() and not arrays.idx_files(path) and not any(path.glob("*.arff")):
        yield folders.read_folder(path, labelled=False)
    else:
        yield read_for_testing(source, options)


def _require_data(examples: Examples | None, source: str) -> Examples:
    if examples is None:
        raise InputError(f"found no data in {source}")
    return examples
