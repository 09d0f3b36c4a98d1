"""Keeps the rows of a work folder as they were added. Nothing is pickled."""

import io
import json
import sqlite3
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image
from pyarrow import feather
from scipy import sparse

from pyro_vbc.data.examples import DatasetItems, ImageFiles, Inputs, Table, count
from pyro_vbc.data.images import decode
from pyro_vbc.data.tables.cells import as_text, name_key
from pyro_vbc.errors import InputError, listing
from pyro_vbc.utils.files import write_whole

PICTURES = "pictures"
_PART_ROWS = 5000
"""SQLite limits the size of a value, so many rows are stored in parts."""
_TABLE_FIELDS = ("decimal", "common_decimal", "format_decimal", "named", "stated", "date_order")


def storable(inputs: Inputs) -> Inputs:
    """The inputs with a Dataset's items read, and with a sparse table made dense."""
    if isinstance(inputs, Table) and inputs.is_sparse:
        return replace(inputs, frame=inputs.frame.sparse.to_dense())
    if not isinstance(inputs, DatasetItems):
        return inputs
    items = [inputs.item(position) for position in range(len(inputs))]
    if all(isinstance(item, Image.Image) for item in items):
        return ImageFiles([decode.Embedded(f"picture {i}", _as_png(item)) for i, item in enumerate(items)])
    arrays = [inputs.input(position) for position in range(len(inputs))]
    if len({array.shape for array in arrays}) > 1:
        raise InputError("the arrays differ in shape: pass them as image files or as Pillow images")
    return np.stack(arrays)


def like_earlier(inputs: Inputs, database: sqlite3.Connection) -> Inputs:
    """The inputs with the columns of the rows that were added first, or an error if they are unlike those."""
    first = database.execute("SELECT form, data FROM inputs WHERE first_id = 0").fetchone()
    if first is None:
        return inputs
    earlier = _decoded(first[0], first[1], Path())
    if _describe(earlier) != _describe(inputs):
        raise InputError(f"the work holds {_describe(earlier)}, and these rows are {_describe(inputs)}")
    if not (isinstance(inputs, Table) and isinstance(earlier, Table)):
        return inputs
    given = {name_key(name): name for name in inputs.frame}
    columns = [name if name in inputs.frame else given.get(name_key(name)) for name in earlier.frame]
    missing = [name for name, own in zip(earlier.frame, columns, strict=True) if own is None]
    if missing:
        raise InputError(f"{inputs.name} lacks the columns {listing(missing)}, which the earlier rows have")
    return replace(inputs, frame=inputs.frame[columns].set_axis(earlier.frame.columns, axis=1))


def write_inputs(database: sqlite3.Connection, folder: Path, first_id: int, inputs: Inputs) -> None:
    for start in range(0, count(inputs), _PART_ROWS):
        part = inputs[np.arange(start, min(start + _PART_ROWS, count(inputs)))]
        form, data = _encoded(part, folder, first_id + start)
        database.execute("INSERT INTO inputs VALUES (?, ?, ?)", (first_id + start, form, data))


def read_inputs(database: sqlite3.Connection, folder: Path) -> Inputs:
    """All rows, in the order of their ids."""
    stored = database.execute("SELECT form, data FROM inputs ORDER BY first_id")
    parts: list[Any] = [_decoded(form, data, folder) for form, data in stored]
    if isinstance(parts[0], Table):
        return replace(parts[0], frame=pd.concat([part.frame for part in parts], ignore_index=True))
    if isinstance(parts[0], ImageFiles):
        return ImageFiles([path for part in parts for path in part.paths])
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


def array_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def array_from(data: bytes) -> np.ndarray:
    return np.load(io.BytesIO(data))


def _describe(inputs: Inputs) -> str:
    if isinstance(inputs, Table):
        return "a table"
    if isinstance(inputs, np.ndarray | sparse.csr_array):
        kind = "sparse arrays" if sparse.issparse(inputs) else "arrays"
        # Joined with floats, pixels from 0 to 255 would be on another scale.
        values = f" of {inputs.dtype}" if inputs.ndim > 2 else ""
        return f"{kind}{values} of the shape {inputs.shape[1:]}"
    return "image files"


def _encoded(inputs: Inputs, folder: Path, first_id: int) -> tuple[str, bytes]:
    buffer = io.BytesIO()
    if isinstance(inputs, Table):
        notes = {"table": json.dumps({name: getattr(inputs, name) for name in _TABLE_FIELDS})}
        columns = {name: _as_arrow(cells) for name, cells in inputs.frame.items()}
        feather.write_feather(pa.table(columns, metadata=notes), buffer)
        return "table", buffer.getvalue()
    if isinstance(inputs, ImageFiles):
        return "pictures", json.dumps(_copied(inputs, folder, first_id)).encode()
    if sparse.issparse(inputs):
        sparse.save_npz(buffer, inputs)
        return "sparse", buffer.getvalue()
    return "array", array_bytes(np.asarray(inputs))


def _decoded(form: str, data: bytes, folder: Path) -> Inputs:
    if form == "table":
        table = feather.read_table(io.BytesIO(data))
        fields = json.loads(table.schema.metadata[b"table"])
        return Table(table.to_pandas(), "the work", **fields)
    if form == "pictures":
        return ImageFiles([folder / PICTURES / name for name in json.loads(data)])
    return sparse.csr_array(sparse.load_npz(io.BytesIO(data))) if form == "sparse" else array_from(data)


def _as_arrow(cells: pd.Series) -> pa.Array:
    """A column that mixes types is kept as text, as a CSV file would hold it."""
    try:
        return pa.array(cells)
    except (pa.ArrowException, TypeError, UnicodeError):
        return pa.array(map(as_text, cells), pa.string())


def _copied(pictures: ImageFiles, folder: Path, first_id: int) -> list[str]:
    """The names of the copies. Those are the ids, since a file's own name may give its class away."""
    (folder / PICTURES).mkdir(exist_ok=True)
    names = []
    for row, path in enumerate(pictures.paths, first_id):
        decode.sample_file_pixels(path)  # a damaged picture is refused here, and not in every later round
        with decode.opened(path) as picture:
            names.append(f"{row}.{str(picture.format).lower()}")
        write_whole(folder / PICTURES / names[-1], path.read_bytes())
    return names


def _as_png(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    decode.as_shown(picture).save(buffer, "png")
    return buffer.getvalue()
