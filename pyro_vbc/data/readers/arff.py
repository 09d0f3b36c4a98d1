"""Reads dense and sparse ARFF. Labels are named by --target, MEKA's -C, or Mulan's XML beside the file."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import arff
import numpy as np
import pandas as pd
from scipy import sparse

from pyro_vbc.data.examples import Examples, Reading, Table
from pyro_vbc.data.limits import MAX_SPARSE_COLUMNS
from pyro_vbc.data.readers.delimited import open_text
from pyro_vbc.data.readers.table_examples import table_examples
from pyro_vbc.errors import InputError

_ATTRIBUTE = re.compile(r"""\s*@attribute\s+('(?:\\.|[^'])*'|"(?:\\.|[^"])*"|[^\s{]+)\s*(.*?)\s*$""", re.I)


def read_arff(path: Path, reading: Reading) -> Examples:
    try:
        with open_text(path) as file:
            lines, is_sparse = _normalised(file.read())
        if (
            len(lines) > MAX_SPARSE_COLUMNS
            and sum(line[:10] == "@attribute" for line in lines) > MAX_SPARSE_COLUMNS
        ):
            raise InputError(f"{path} has more than {MAX_SPARSE_COLUMNS:,} attributes, which is the limit")
        parsed = arff.load(iter(lines), return_type=arff.LOD_GEN if is_sparse else arff.DENSE_GEN)
        attributes = parsed["attributes"]
        frame = (_sparse_frame if is_sparse else _dense_frame)(list(parsed["data"]), attributes)
    except InputError:
        raise
    except (arff.ArffException, ValueError, IndexError, OverflowError) as error:
        raise InputError(f"{path} is not valid ARFF: {_described(error)}") from error
    if not len(frame):
        raise InputError(f"{path} has no rows of data")
    if reading.labelled and not (reading.target and set(reading.target) <= set(frame)):
        reading = replace(
            reading, target=reading.target or _label_names(path, parsed["relation"], list(frame))
        )
    return table_examples(Table(frame, str(path)), reading, path.parent)


def _described(error: Exception) -> str:
    try:
        return " ".join(str(error).replace("line -1", "a row").split())[:300]
    except (TypeError, ValueError):  # liac-arff formats its message with the offending text in it
        return type(error).__name__


def _normalised(text: str) -> tuple[list[str], bool]:
    """Lines in the spelling that liac-arff insists on, and whether the rows are sparse."""
    lines = re.split(r"\r\n|\r|\n", text)
    for i, line in enumerate(lines):
        if match := _ATTRIBUTE.match(line):
            kind = "string" if match[2].lower().startswith("date") else match[2]
            lines[i] = f"@attribute {match[1]} {kind}"
        elif line.strip().lower().startswith("@relation"):
            lines[i] = "@relation '" + re.sub(r"""['"]""", "", line.strip()[9:]).strip() + " '"
        elif line.strip().lower().startswith("@data"):
            rows = (row.strip() for row in lines[i + 1 :])
            return lines, all(row.startswith("{") for row in rows if row and not row.startswith("%"))
    return lines, False


def _is_flag(kind: Any) -> bool:
    return isinstance(kind, list) and set(kind) <= {"0", "1"}


def _column(values: list[Any], kind: Any) -> Any:
    if kind == "STRING":
        return pd.array(values, dtype="string")
    if isinstance(kind, list) and not _is_flag(kind):
        return pd.Categorical(values, categories=kind)
    return np.array([np.nan if value is None else float(value) for value in values])


def _dense_frame(rows: list[list[Any]], attributes: list[tuple[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {name: _column([row[i] for row in rows], kind) for i, (name, kind) in enumerate(attributes)}
    )


def _sparse_frame(rows: list[dict[int, Any]], attributes: list[tuple[str, Any]]) -> pd.DataFrame:
    """An entry that is left out is 0, or a nominal attribute's first value."""
    dense = {
        i: kind
        for i, (_, kind) in enumerate(attributes)
        if kind == "STRING" or (isinstance(kind, list) and not (_is_flag(kind) and kind[0] == "0"))
    }
    entries = [
        (r, i, np.nan if v is None else float(v))
        for r, row in enumerate(rows)
        for i, v in row.items()
        if i not in dense
    ]
    at, column, values = np.array(entries).reshape(-1, 3).T
    matrix = sparse.csc_array(
        (values, (at.astype(int), column.astype(int))), shape=(len(rows), len(attributes))
    )
    columns = {}
    for i, (name, kind) in enumerate(attributes):
        if i in dense:
            first = kind[0] if isinstance(kind, list) else None
            columns[name] = _column([row.get(i, first) for row in rows], kind)
        else:
            stored = slice(matrix.indptr[i], matrix.indptr[i + 1])
            cells = np.zeros(len(rows), np.float32)
            cells[matrix.indices[stored]] = matrix.data[stored]
            columns[name] = pd.arrays.SparseArray(cells, fill_value=0)
    return pd.DataFrame(columns)


def _label_names(path: Path, relation: str, names: list[str]) -> tuple[str, ...]:
    if meka := re.search(r"(?:^|[\s:])-C\s*(-?\d+)", relation):
        number = int(meka[1])
        if not 0 < abs(number) < len(names):
            raise InputError(f"{path} declares -C {number}, and has {len(names)} attributes")
        return tuple(names[:number] if number > 0 else names[number:])
    # The XML whose name starts the file's own comes first: flags.xml for flags-train.arff.
    beside = sorted(
        path.parent.glob("*.[xX][mM][lL]"), key=lambda p: (not path.stem.startswith(p.stem), -len(p.stem))
    )
    for xml in beside:
        own = path.stem.startswith(xml.stem)
        try:
            elements = ElementTree.parse(xml).iter()
        except ElementTree.ParseError as error:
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
