"""Rows for people as Label Studio's tasks, and their labels from its export."""

import base64
import io
import json
from pathlib import Path
from typing import Any
from xml.sax.saxutils import quoteattr

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import ImageFiles
from pyro_vbc.data.images import decode
from pyro_vbc.data.tables.cells import as_text, list_text
from pyro_vbc.errors import InputError
from pyro_vbc.triage.answers import NOBODY_KNOWS
from pyro_vbc.triage.ledger import Ledger
from pyro_vbc.triage.round_files import ID_IN_LABEL_STUDIO, NEW_CLASS, shown_inputs, stamped
from pyro_vbc.utils.files import to_json, write_whole

INTERFACE = "label-studio.xml"
_PICTURE_SIDE = 1024
_FORM = """<View>
  {row}
  <Choices name="label" toName="row" choice="single" showInline="true">
    {choices}
  </Choices>
  <TextArea name="{new_class}" toName="row" rows="1" maxSubmissions="1" placeholder="Or a new class"/>
</View>
"""


def write_tasks(path: Path, ledger: Ledger, folder: Path, ids: np.ndarray) -> Path:
    """Writes the tasks, and returns the path of the labelling interface for the classes so far."""
    inputs = shown_inputs(ledger, folder, ids)
    if isinstance(inputs, ImageFiles):
        tag, key, values = "Image", "image", list(map(_as_url, inputs.paths))
    elif inputs.frame.shape[1] == 1:
        tag, key, values = "Text", "text", list(map(list_text, inputs.frame.iloc[:, 0]))
    else:
        tag, key, values = "Table", "cells", inputs.frame.map(list_text).to_dict("records")
    tasks = [
        {"data": {ID_IN_LABEL_STUDIO: row, key: value}}
        for row, value in zip(stamped(ledger, ids), values, strict=True)
    ]
    names = [*sorted(map(as_text, ledger.classes)), NOBODY_KNOWS]
    choices = "\n    ".join(f"<Choice value={quoteattr(name)}/>" for name in names)
    form = _FORM.format(row=f'<{tag} name="row" value="${key}"/>', choices=choices, new_class=NEW_CLASS)
    write_whole(folder / INTERFACE, form.encode())
    write_whole(path, to_json(tasks).encode())
    return folder / INTERFACE


def read_export(path: Path) -> pd.Series:
    """The labels of a JSON export, on their ids as they are written. A task's latest annotation counts."""
    try:
        tasks = json.loads(path.read_bytes())
        labels = [_label(task.get("annotations", [])) for task in tasks]
        return pd.Series(labels, [task["data"][ID_IN_LABEL_STUDIO] for task in tasks], object)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is no export of these tasks ({error!r}): in Label Studio, export as JSON, not JSON-MIN"
        ) from error


def _label(annotations: list[dict[str, Any]]) -> str:
    """A class that was typed goes before one that was ticked. A task that was skipped is set aside."""
    answered = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not answered:
        return NOBODY_KNOWS if annotations else ""
    latest = max(answered, key=lambda annotation: annotation.get("updated_at", ""))
    values = [result["value"] for result in latest["result"]]
    given = [text for kind in ("text", "choices") for value in values for text in value.get(kind, [])]
    return next(filter(None, map(as_text, given)), "")


def _as_url(path: Path | decode.Embedded) -> str:
    """The picture is part of its task, so Label Studio needs no access to the folder."""
    with decode.opened(path) as image:
        picture = decode.as_shown(image)
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    buffer = io.BytesIO()
    picture.save(buffer, "jpeg", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
