"""The actual images or rows that deserve a look."""

import io
import warnings

import numpy as np
from PIL import Image
from torch import Tensor

from pyro_vbc.data.examples import Examples, ImageFiles, Inputs, Table
from pyro_vbc.data.images.decode import open_picture
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import DataWarning
from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import page
from pyro_vbc.store.provenance import shown_name
from pyro_vbc.utils.formatting import percent

SHOWN = 12
_COLUMNS = 6
_LABELS = 6
_CANDIDATES = 20


def cases(predictor: Predictor, evaluation: Evaluation, order: np.ndarray, caption: str) -> page.Element:
    """A table or gallery of the first test rows in `order`, which holds their positions."""
    chosen = order[:SHOWN]
    facts = {
        "true": _labels(predictor, evaluation.y[chosen]),
        "predicted": _labels(predictor, evaluation.prediction.decisions[chosen]),
        "confidence": [percent(float(value)) for value in evaluation.confidence[chosen]],
    }
    if evaluation.prediction.ood[chosen].all() and len(predictor.summary.profile.marks):
        unusual = predictor.summary.profile.unusual(evaluation.rows.take(chosen))
        facts["unusual columns"] = [", ".join(names) or "none on its own" for names in unusual]
    return shown(predictor, evaluation.examples[chosen], evaluation.rows.subset(chosen), facts, caption)


def doubtful_labels(predictor: Predictor, examples: Examples) -> page.Section:
    """Shows the training rows whose labels are least probable.

    `examples` are the labelled examples that the predictor was fitted on.
    """
    quality = predictor.labels.quality.cpu().numpy()
    rated = int(np.isfinite(quality).sum())
    worst = quality.argsort(kind="stable")[:SHOWN]
    worst = worst[quality[worst] < 0.5]
    if not len(worst):
        return page.Section(
            "Labels to check", [page.text(f"None of the {rated:,} labels that could be rated looks wrong.")]
        )
    positions = worst if predictor.split.source is None else predictor.split.source[worst]
    suspects = examples[examples.positions.searchsorted(positions)]
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # training has warned of these rows
        rows = predictor.schema.encode(suspects.inputs)
    facts = {
        "labelled": _labels(predictor, predictor.task.encode(suspects).numpy()),
        "predicted": _labels(predictor, predictor.decisions(rows)),
        "probability of the label": [percent(float(value)) for value in quality[worst]],
    }
    about = page.text(
        f"{rated:,} of the {len(quality):,} training rows were rated by a network that never saw them.",
        "These labels are the least probable. They may be wrong, or the rows may only be hard.",
    )
    return page.Section(
        "Labels to check", [about, shown(predictor, suspects, rows, facts, "Likely wrong labels")]
    )


def candidate_classes(
    predictor: Predictor, examples: Examples, rows: Rows, candidates: np.ndarray
) -> page.Section:
    """Shows some rows of each candidate class. `candidates` [N] is what `discover` found."""
    sizes = np.bincount(candidates[candidates >= 0])
    if not len(sizes):
        return page.Section(
            "Candidate classes", [page.text(f"The {len(rows):,} rows hold no group of unfamiliar rows.")]
        )
    blocks = [
        page.text(
            f"{sizes.sum():,} of the {len(rows):,} rows are unfamiliar and form groups.",
            "Each group may be a new class.",
            f"The largest {_CANDIDATES} of the {len(sizes):,} groups are shown."
            if len(sizes) > _CANDIDATES
            else "",
            "To add a class, label some of its rows and train again.",
        )
    ]
    for number, size in enumerate(sizes[:_CANDIDATES]):
        some = subsample_evenly(np.flatnonzero(candidates == number), SHOWN // 2)
        facts = {"taken for": _labels(predictor, predictor.decisions(rows.subset(some)))}
        blocks.append(
            shown(predictor, examples[some], rows.subset(some), facts, f"Candidate {number}: {size:,} rows")
        )
    return page.Section("Candidate classes", blocks)


def _labels(predictor: Predictor, values: np.ndarray) -> list[str]:
    """Each row's class [N] or label set [N, C] as a short text."""
    names = np.array(predictor.task.names, dtype=object)
    if values.ndim == 1:
        return [cut(name) for name in names[values]]
    return [_label_set(names[row == 1]) for row in values]


def _label_set(names: np.ndarray) -> str:
    text = cut(", ".join(names[:_LABELS]), 90)
    if len(names) > _LABELS:
        text += f" and {len(names) - _LABELS} more"
    return text or "(none)"


def shown(
    predictor: Predictor, examples: Examples, rows: Rows, facts: dict[str, list[str]], caption: str
) -> page.Element:
    """A table of rows, or a gallery of images. `facts` has a text for each row under each heading."""
    ids = [str(row_id) for row_id in examples.ids]
    values = rows.take(slice(None))
    if isinstance(predictor.schema, TableSchema):
        header, cells = _cells(predictor.schema, values.numpy(), examples.inputs)
        lines = [[*leading, *row] for *leading, row in zip(ids, *facts.values(), cells, strict=True)]
        return page.table(["row", *facts, *header], lines, caption)
    cards = [
        {
            "png": _thumbnail(examples.inputs, values, index, predictor.schema),
            "lines": [
                *(f"{heading}: {texts[index]}" for heading, texts in facts.items()),
                f"row {row_id}" if row_id.isdigit() else shown_name(row_id),
            ],
        }
        for index, row_id in enumerate(ids)
    ]
    return {"kind": "gallery", "caption": caption, "cards": cards}


def cut(text: str, length: int = 40) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _cells(schema: TableSchema, values: np.ndarray, inputs: Inputs) -> tuple[list[str], list[list[str]]]:
    """The header and cells of the first few columns, with texts first.

    A column that the model does not use may be private, and is left out.
    """
    is_sparse = values.shape[1] > _COLUMNS and np.count_nonzero(values) < 0.2 * values.size
    if is_sparse and not schema.texts:
        present = [[schema.fields[j].name for j in np.flatnonzero(row)[:_COLUMNS]] for row in values]
        return ["first features that are not 0"], [[cut(", ".join(names), 90)] for names in present]
    if not isinstance(inputs, Table):
        header = [column.name for column in schema.fields[:_COLUMNS]]
        return header, [[f"{value:.4g}" for value in row[:_COLUMNS]] for row in values]
    used = sorted(zip(schema.used, schema.match(inputs), strict=True), key=lambda pair: not pair[0].slots)
    first = used[: _COLUMNS // 2 if schema.texts else _COLUMNS]
    cells = [[_cell(cell, bool(column.slots)) for cell in inputs.frame[name]] for column, name in first]
    return [cut(column.name, 16) for column, _ in first], [list(row) for row in zip(*cells, strict=True)]


def _cell(value: object, is_text: bool) -> str:
    if isinstance(value, float) and not np.isnan(value):
        return f"{value:.5g}"
    return cut(as_text(value), 200 if is_text else 40)


def _thumbnail(inputs: Inputs, values: Tensor, row: int, schema: Schema) -> str:
    if isinstance(inputs, ImageFiles) and isinstance(schema, ImageSchema):
        picture = open_picture(inputs.paths[row], 96, schema.scale)
    else:
        pixels = values[row].permute(1, 2, 0).float().numpy()
        pixels = pixels if pixels.shape[2] == 3 else pixels[..., 0]
        picture = Image.fromarray((255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8))
    picture.thumbnail((96, 96))
    buffer = io.BytesIO()
    picture.save(buffer, "png", icc_profile=None)
    return page.encoded(buffer)
