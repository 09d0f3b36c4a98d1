"""Chooses the reader for a source: the file, folder or name of a data set that follows --data."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from pyro_vbc.data.examples import Examples, ImageFiles, ReadOptions
from pyro_vbc.data.images import decode
from pyro_vbc.data.readers import arrays, folders, libsvm, named, tables
from pyro_vbc.data.readers.arff import read_arff
from pyro_vbc.data.readers.compression import format_suffix, unpacked
from pyro_vbc.data.readers.table_examples import table_examples
from pyro_vbc.data.readers.table_folders import table_files, table_names
from pyro_vbc.errors import InputError


def read_part(source: str, part: str, options: ReadOptions) -> Examples | None:
    """The "train" or the "test" part of a source. A source that has no parts is all "train"."""
    path = Path(source).expanduser()
    if source in named.NAMES and not path.exists():
        return named.read_named(source, part)
    if not path.exists():
        raise InputError(f"{source} does not exist, and is not one of the data sets {', '.join(named.NAMES)}")
    path = _opened(path)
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
    if _is_one_text(path, options):
        return replace(folders.read_texts([path], options), ids=np.array([path.name]), name=str(path))
    if _is_table(path):
        return table_examples(tables.read_table([path], options), options, path.parent)
    return libsvm.read_libsvm(path, options)


def _opened(path: Path) -> Path:
    """The path itself or, for a ZIP archive, the one file or folder in it, or else the folder of them all."""
    if path.suffix.lower() != ".zip" or not path.is_file():
        return path
    folder = unpacked(path)
    entries = [entry for entry in folder.iterdir() if not folders.is_litter(entry.name)]
    return entries[0] if len(entries) == 1 else folder


def _is_one_text(path: Path, options: ReadOptions) -> bool:
    return options.training_layout.get("text_files", False) and path.suffix.lower() in folders.TEXT_SUFFIXES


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
        listed = ", ".join(file.name for file in arff_files)
        raise InputError(f"{path} holds several sets ({listed}): name one file")
    if arff_files:
        return read_arff(arff_files[0], options)
    names = table_names(path)
    if names:
        files = table_files(path, names, part)
        # A competition's test.csv has no labels.
        if part == "test" and options.for_training:
            options = replace(options, may_lack_labels=True)
        return table_examples(tables.read_table(files, options), options, path) if files else None
    needs_labels = options.labelled and not options.may_lack_labels
    folder = folders.part_folder(path, part, needs_labels)
    return folders.read_folder(folder, options) if folder else None


def read_for_training(source: str, reading: ReadOptions) -> tuple[Examples, Examples | None]:
    """The training part and any test part. A source with only a test part is trained on as a whole."""
    train = read_part(source, "train", reading)
    # A test part has label sets if the training part has, even if none of its own rows has two tags.
    tags = reading.tags or ("|" if train is not None and train.tagged else None)
    test = read_part(source, "test", replace(reading, tags=tags))
    if train is None:
        train = _require_data(test, source)
        test = None
    if len(train.metadata.arrays()) < len(reading.extras):
        raise InputError(
            f"--{next(iter(reading.extras)).replace('_', '-')} names a column, and {source} is no table"
        )
    return train, test


def read_for_testing(source: str, options: ReadOptions) -> Examples:
    """The test part, or everything if there is none."""
    test = read_part(source, "test", options)
    return test if test is not None else _require_data(read_part(source, "train", options), source)


def stream_for_prediction(source: str, options: ReadOptions) -> Iterator[Examples]:
    """Unlabelled examples in input order. A table comes in pieces, so its size does not matter."""
    path = _opened(Path(source).expanduser())
    options = replace(options, labelled=False, ignore=())
    table_paths = _tables_to_predict(path, options)
    if table_paths:
        start = 0
        for piece in chain.from_iterable(tables.table_pieces(file, options) for file in table_paths):
            examples = table_examples(piece, options, table_paths[0].parent)
            has_file_names = isinstance(examples.inputs, ImageFiles)
            yield examples if has_file_names else replace(examples, ids=examples.ids + start)
            start += len(examples)
    elif path.is_dir() and not arrays.idx_files(path) and not any(path.glob("*.arff")):
        yield folders.read_folder(path, options)
    else:
        yield read_for_testing(source, options)


def _tables_to_predict(path: Path, options: ReadOptions) -> list[Path]:
    """The table's files, or none if the source is no table. A test table goes before a training one."""
    if path.is_file():
        return [path] if _is_table(path) and not _is_one_text(path, options) else []
    names = table_names(path) if path.is_dir() else []
    return table_files(path, names, "test") or table_files(path, names, "train")


def _require_data(examples: Examples | None, source: str) -> Examples:
    if examples is None:
        raise InputError(f"found no data in {source}")
    return examples
