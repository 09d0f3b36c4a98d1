"""The actual images or rows that deserve a look."""

import io

import numpy as np
from PIL import Image

from pyro_vbc.classifier import Classifier
from pyro_vbc.data.cells import as_text
from pyro_vbc.data.examples import ImageFiles, Table
from pyro_vbc.data.pictures import open_picture
from pyro_vbc.data.table_schema import TableSchema
from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.report import page

SHOWN = 12
_COLUMNS = 6


def cases(classifier: Classifier, evaluation: Evaluation, order: np.ndarray, caption: str) -> page.Element:
    """The first rows of `order`."""
    chosen, names = order[:SHOWN], np.array(classifier.task.names, dtype=object)

    def label(value: np.ndarray) -> str:
        if not value.ndim:
            return _cut(names[value])
        on = names[value == 1]
        return _cut(", ".join(on[:6]), 90) + f" and {len(on) - 6} more" * (len(on) > 6) or "(none)"

    facts = [
        [
            str(evaluation.examples.ids[i]),
            label(evaluation.y[i]),
            label(evaluation.prediction.decisions[i]),
            f"{evaluation.confidence[i]:.1%}",
        ]
        for i in chosen
    ]
    if isinstance(classifier.schema, TableSchema):
        header, cells = _cells(classifier.schema, evaluation, chosen)
        rows = [fact + row for fact, row in zip(facts, cells, strict=True)]
        return page.table(["row", "true", "predicted", "confidence", *header], rows, caption)
    cards = [
        {
            "png": _thumbnail(evaluation, i),
            "lines": [
                f"true: {true}",
                f"predicted: {guess}, {sure}",
                name if not name.isdigit() else f"row {name}",
            ],
        }
        for i, (name, true, guess, sure) in zip(chosen, facts, strict=True)
    ]
    return {"kind": "gallery", "caption": caption, "cards": cards}


def _cut(text: str, length: int = 40) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _cells(
    schema: TableSchema, evaluation: Evaluation, chosen: np.ndarray
) -> tuple[list[str], list[list[str]]]:
    values, inputs = evaluation.rows.take(chosen).numpy(), evaluation.examples.inputs
    if values.shape[1] > _COLUMNS and np.count_nonzero(values) < 0.2 * values.size:
        present = [[schema.fields[j].name for j in np.flatnonzero(row)[:_COLUMNS]] for row in values]
        return ["first features that are not 0"], [[_cut(", ".join(names), 90)] for names in present]
    if isinstance(inputs, Table):
        frame = inputs.frame.iloc[chosen, :_COLUMNS]
        rows = [
            [f"{c:.5g}" if isinstance(c, float) else _cut(as_text(c)) for c in row]
            for row in frame.to_numpy(object)
        ]
        return [_cut(name, 16) for name in frame], rows
    return [column.name for column in schema.fields[:_COLUMNS]], [
        [f"{v:.4g}" for v in row[:_COLUMNS]] for row in values
    ]


def _thumbnail(evaluation: Evaluation, row: int) -> str:
    inputs = evaluation.examples.inputs
    if isinstance(inputs, ImageFiles):
        picture = open_picture(inputs.paths[row], 96)
    else:
        pixels = evaluation.rows.take(np.array([row]))[0].permute(1, 2, 0).float().numpy()
        pixels = pixels if pixels.shape[2] == 3 else pixels[..., 0]
        picture = Image.fromarray((255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8))
    picture.thumbnail((96, 96))
    picture.save(buffer := io.BytesIO(), "png", icc_profile=None)
    return page.encoded(buffer)
