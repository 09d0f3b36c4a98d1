"""Reads dense and sparse ARFF. Labels are named by --target, MEKA's -C, or Mulan's XML beside the file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_vbc.data.examples import Examples, ReadOptions, Table
from pyro_vbc.data.readers.arff_syntax import Arff, Attribute, parse_arff
from pyro_vbc.data.readers.metadata import from_columns
from pyro_vbc.data.readers.table_examples import table_examples
from pyro_vbc.data.readers.text_files import encoding_of, open_text
from pyro_vbc.errors import InputError, listing, warn

_Cells: TypeAlias = np.ndarray | pd.api.extensions.ExtensionArray


def read_arff(path: Path, options: ReadOptions) -> Examples:
    with open_text(path, encoding_of(path, options)) as file:
        parsed = parse_arff(file, path)
    if not parsed.weights:
        raise InputError(f"{path} has no rows of data")
    names = list(parsed.attributes)
    if options.labelled and not options.target:
        options = replace(options, target=_label_names(path, parsed.relation, names))
    frame = pd.DataFrame(dict(zip(names, _columns(parsed), strict=True)), copy=False)
    examples = table_examples(
        Table(frame, str(path), options.decimal, date_order=options.date_order), options, path.parent
    )
    has_equal_weights = len(set(parsed.weights)) == 1
    if has_equal_weights or examples.metadata.weight is not None or not options.for_training:
        return examples
    weights = Table(pd.DataFrame({"weight": parsed.weights}), str(path))
    return examples.with_metadata(weight=from_columns(weights, {"weight": "weight"}).weight)


def _columns(parsed: Arff) -> Iterator[_Cells]:
    """Each attribute's cells. An entry that a sparse row leaves out is 0, or the first nominal value."""
    num_rows = len(parsed.weights)
    shape = (num_rows, len(parsed.attributes))
    matrix = sparse.csr_array((parsed.values, parsed.indices, parsed.indptr), shape, dtype=float).tocsc()
    for column, attribute in enumerate(parsed.attributes.values()):
        stored = slice(matrix.indptr[column], matrix.indptr[column + 1])
        cells = np.zeros(num_rows)
        cells[matrix.indices[stored]] = matrix.data[stored]
        yield _decode_column(cells, attribute, parsed.is_sparse)


def _decode_column(cells: np.ndarray, attribute: Attribute, is_sparse: bool) -> _Cells:
    """Turns codes back into texts or categories. A nominal attribute of 0 and 1 becomes numbers."""
    levels = list(attribute.codes)
    if attribute.type != "numeric":
        codes = np.nan_to_num(cells, nan=-1).astype(int)
        if attribute.type == "string":
            return pd.array(np.array([*levels, None], object)[codes], dtype="string")
        if not set(levels) <= {"0", "1"}:
            return pd.Categorical.from_codes(codes, levels)
        cells = np.array([*map(float, levels), np.nan])[codes]
    omitted_means_one = levels[:1] == ["1"]
    if not is_sparse or omitted_means_one:
        return cells
    # float32 halves the memory, but would round large values.
    dtype = float if (np.abs(cells) > 1e4).any() else np.float32
    return pd.arrays.SparseArray(cells.astype(dtype), fill_value=0)


def _label_names(path: Path, relation: str, names: list[str]) -> tuple[str, ...]:
    """The labels that Mulan's XML names, or else those that MEKA's -C counts from the start or the end.

    The XML wins, because a -C may be left over from before a filter moved the attributes.
    """
    xml_labels = _labels_from_xml(path, names)
    meka_option = re.search(r"(?:^|[\s:])-C\s*(-?\d{1,9})", relation)
    if not meka_option:
        return xml_labels
    count = int(meka_option[1])
    meka_labels = tuple(names[:count] if count > 0 else names[count:])
    if xml_labels and xml_labels != meka_labels:
        warn(
            f"{path} declares -C {count}, and the XML beside it names {listing(xml_labels, 5)}: "
            "the XML's are the labels"
        )
    elif not 0 < abs(count) < len(names):
        raise InputError(f"{path} declares -C {count}, and has {len(names)} attributes")
    return xml_labels or meka_labels


def _labels_from_xml(path: Path, names: list[str]) -> tuple[str, ...]:
    """The labels of the first XML file beside `path` whose labels are all among `names`.

    An XML file with a matching name, such as flags.xml for flags-train.arff, is tried first and must fit.
    """
    xml_files = sorted(
        path.parent.glob("*.[xX][mM][lL]"),
        key=lambda xml: (not path.stem.startswith(xml.stem), -len(xml.stem)),
    )
    for xml in xml_files:
        name_matches = path.stem.startswith(xml.stem)
        try:
            elements = ElementTree.parse(xml).iter()
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            if name_matches:
                raise InputError(f"{xml} is not valid XML ({error})") from error
            continue
        labels = {
            element.attrib["name"]
            for element in elements
            if element.tag.rpartition("}")[2] == "label" and "name" in element.attrib
        }
        if labels and labels <= set(names):
            return tuple(name for name in names if name in labels)
        if labels and name_matches:
            raise InputError(f"{xml} names the label {min(labels - set(names))!r}, which {path.name} lacks")
    return ()
