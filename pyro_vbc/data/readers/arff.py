"""Reads dense and sparse ARFF. Labels are named by --target, MEKA's -C, or Mulan's XML beside the file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_vbc.data.examples import Examples, ReadOptions, Table
from pyro_vbc.data.readers.arff_syntax import Arff, Kind, parse
from pyro_vbc.data.readers.delimited import open_text
from pyro_vbc.data.readers.extras import from_column
from pyro_vbc.data.readers.table_examples import table_examples
from pyro_vbc.errors import InputError, listing, warn


def read_arff(path: Path, reading: ReadOptions) -> Examples:
    with open_text(path, reading) as file:
        parsed = parse(file, path)
    if not parsed.weights:
        raise InputError(f"{path} has no rows of data")
    names = list(parsed.kinds)
    if reading.labelled and not reading.target:
        reading = replace(reading, target=_label_names(path, parsed.relation, names))
    frame = pd.DataFrame(dict(zip(names, _columns(parsed), strict=True)), copy=False)
    examples = table_examples(Table(frame, str(path), reading.decimal), reading, path.parent)
    if len(set(parsed.weights)) == 1 or "weight" in examples.extras or not reading.for_training:
        return examples
    weights = from_column("weight", Table(pd.DataFrame({"weight": parsed.weights}), str(path)), "weight")
    return replace(examples, extras=examples.extras | {"weight": weights})


def _columns(parsed: Arff) -> Iterator[Any]:
    """An entry that a sparse row leaves out is 0, which is a nominal attribute's first value."""
    shape = len(parsed.weights), len(parsed.kinds)
    matrix = sparse.csr_array((parsed.values, parsed.places, parsed.ends), shape, dtype=float).tocsc()
    for i, kind in enumerate(parsed.kinds.values()):
        stored, cells = slice(matrix.indptr[i], matrix.indptr[i + 1]), np.zeros(shape[0])
        cells[matrix.indices[stored]] = matrix.data[stored]
        yield _column(cells, kind, parsed.is_sparse)


def _column(cells: np.ndarray, kind: Kind, is_sparse: bool) -> Any:
    levels = list(kind.codes)
    if kind.name != "numeric":
        codes = np.nan_to_num(cells, nan=-1).astype(int)
        if kind.name == "string":
            return pd.array(np.array([*levels, None], object)[codes], dtype="string")
        if not set(levels) <= {"0", "1"}:
            return pd.Categorical.from_codes(codes, levels)
        cells = np.array([*map(float, levels), np.nan])[codes]
    if not is_sparse or levels[:1] == ["1"]:
        return cells
    exact = np.float32 if not (np.abs(cells) > 1e4).any() else float
    return pd.arrays.SparseArray(cells.astype(exact), fill_value=0)


def _label_names(path: Path, relation: str, names: list[str]) -> tuple[str, ...]:
    """The XML names them outright. A -C may be left over from before a filter moved the attributes."""
    listed, meka = _listed_beside(path, names), re.search(r"(?:^|[\s:])-C\s*(-?\d{1,9})", relation)
    if not meka:
        return listed
    number = int(meka[1])
    counted = tuple(names[:number] if number > 0 else names[number:])
    if listed and listed != counted:
        warn(
            f"{path} declares -C {number}, and the XML beside it names {listing(listed, 5)}: "
            "the XML's are the labels"
        )
    elif not 0 < abs(number) < len(names):
        raise InputError(f"{path} declares -C {number}, and has {len(names)} attributes")
    return listed or counted


def _listed_beside(path: Path, names: list[str]) -> tuple[str, ...]:
    # The XML whose name starts the file's own comes first: flags.xml for flags-train.arff.
    beside = sorted(
        path.parent.glob("*.[xX][mM][lL]"), key=lambda p: (not path.stem.startswith(p.stem), -len(p.stem))
    )
    for xml in beside:
        own = path.stem.startswith(xml.stem)
        try:
            elements = ElementTree.parse(xml).iter()
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            if own:
                raise InputError(f"{xml} is not valid XML ({error})") from error
            continue
        labels = {
            e.attrib["name"] for e in elements if e.tag.rpartition("}")[2] == "label" and "name" in e.attrib
        }
        if labels and labels <= set(names):
            return tuple(name for name in names if name in labels)
        if labels and own:
            raise InputError(f"{xml} names the label {min(labels - set(names))!r}, which {path.name} lacks")
    return ()
