"""A classifier as an ONNX model: preprocessing, encoder, draws, temperature and OOD score in one graph."""

import contextlib
import copy
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor, nn

from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import InputError, import_extra, warn
from pyro_vbc.inference.distributions import diagonal_gaussian
from pyro_vbc.predictor.fast.batchnorm import folded
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.stats.conformal import rows_needed
from pyro_vbc.utils.devices import PYRO_LOCK
from pyro_vbc.utils.files import write_whole

TOLERANCE = 1e-4
MAX_BYTES = 2_000_000_000
"""Protocol Buffers holds 2 GiB, and the graph itself needs some of that."""
_COVERAGES = (0.8, 0.9, 0.95, 0.99)
OUTPUTS = {"probabilities": "probs", "ood_score": "ood_score", "ood": "ood", "label": "decisions"}
"""The graph's outputs, and the attribute of `Prediction` behind each."""


class _Graph(nn.Module):
    """The module that is traced. It also does the arithmetic that the schema does before the encoder."""

    def __init__(self, predictor: Predictor, coverage: float | None) -> None:
        super().__init__()
        self.coverage = coverage
        self.outputs = OUTPUTS if coverage is None else OUTPUTS | {"set": "sets"}
        self.predictor = copy.deepcopy(predictor).cpu().eval()
        self.predictor.network.encoder = folded(self.predictor.network.encoder)
        self.white = (predictor.schema.white or 1.0) if isinstance(predictor.schema, ImageSchema) else None
        self.offsets = _offsets(predictor)
        self.bounds = _date_bounds(predictor)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.offsets is not None:
            x = (x - self.offsets).float()
        if self.bounds is not None:
            low, high = self.bounds
            x = torch.where(x < low, low, torch.where(x > high, high, x))  # NaN must stay NaN
        if self.white is not None:
            x = x / self.white
        prediction = self.predictor(x, coverage=self.coverage)
        return tuple(getattr(prediction, name) for name in self.outputs.values())


def _offsets(predictor: Predictor) -> Tensor | None:
    """[inputs], what the schema subtracts from each column, or None if it subtracts nothing.

    float32 cannot hold the raw values of a column with an offset, so the graph then takes float64.
    """
    schema = predictor.schema
    return torch.tensor(schema.offsets) if isinstance(schema, TableSchema) and schema.offsets.any() else None


def _date_bounds(predictor: Predictor) -> Tensor | None:
    """[2, inputs]: the range within which the schema holds each calendar part. Other inputs have none."""
    schema = predictor.schema
    if not isinstance(schema, TableSchema) or not schema.date_bounds:
        return None
    bounds = torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, len(schema.offsets))
    for place, ends in schema.date_bounds.items():
        bounds[:, place] = torch.tensor(ends)
    return bounds


def _expected_input(predictor: Predictor) -> tuple[dict[str, Any], Tensor]:
    """A description of the graph's input for the metadata, and five made-up rows."""
    schema = predictor.schema
    generator = torch.Generator().manual_seed(0)
    if isinstance(schema, ImageSchema):
        details, example = _image_input(schema, generator)
    else:
        assert isinstance(schema, TableSchema)
        details, example = _table_input(schema, generator)
    offsets = _offsets(predictor)
    if offsets is not None:
        example = example + offsets
    description = {
        "name": "input",
        "dtype": example.numpy().dtype.name,
        "shape": ["batch", *example.shape[1:]],
    }
    return description | details, example


def _image_input(schema: ImageSchema, generator: torch.Generator) -> tuple[dict[str, Any], Tensor]:
    pixels = f"from 0 to {schema.white:g}" if schema.white else "normalised as in training"
    details: dict[str, Any] = {"layout": "NCHW", "pixels": pixels, "centre_crop": schema.keep}
    details |= dict(zip(("crop_mode", "interpolation", "border"), schema.framing or (), strict=False))
    example = torch.rand(5, schema.channels, schema.height, schema.width, generator=generator)
    return details, example * (schema.white or 1)


def _table_input(schema: TableSchema, generator: torch.Generator) -> tuple[dict[str, Any], Tensor]:
    columns = [
        {"name": field.name} | ({"categories": field.levels} if field.kind == "category" else {})
        for field in schema.fields
    ]
    details: dict[str, Any] = {"columns": columns, "category": "its position in the list", "empty": "NaN"}
    if schema.texts:
        details["texts"] = [column.to_json() | {"slots": column.slots} for column in schema.texts]
    example = torch.rand(5, len(schema.fields) + schema.slots, generator=generator).round()
    example[:, len(schema.fields) :] = 1  # A text has no gaps between its slots.
    return details, example


def to_onnx(predictor: Predictor, path: Path, coverage: float | None = None) -> None:
    """The file is written only if onnxruntime gives the same probabilities as the classifier.

    The sets are an output only with a `coverage`, because programs unpack the four others by position.
    """
    import_extra("onnxscript", "onnx", "export")
    onnx = import_extra("onnx", "onnx", "export")
    runtime = import_extra("onnxruntime", "onnx", "export")
    size = sum(tensor.nbytes for tensor in predictor.state_dict().values())
    if size > MAX_BYTES:
        raise InputError(
            f"the run's weights take {size / 1e9:.1f} GB, and an ONNX file holds at most 2 GB: "
            "train with a smaller backbone or fewer members"
        )
    input_description, example = _expected_input(predictor)
    if coverage is not None:
        _prepare_sets(predictor, coverage)
    graph = _Graph(predictor, coverage).requires_grad_(False)
    if diagonal_gaussian(graph.predictor(example.float()).q) is None:
        raise InputError(
            f"the guide {predictor.config.name_of('guide')!r} cannot be exported: only diagonal Gaussians can"
        )
    model = _traced(graph, example[:3], predictor.plan.encoder)
    metadata = _metadata(predictor, input_description)
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported it
    data = model.SerializeToString()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    onnx_probs = session.run(None, {"input": example.numpy()})[0]
    gap = np.abs(onnx_probs - graph(example)[0].numpy()).max()
    if np.isnan(gap) or gap > TOLERANCE:
        raise InputError(
            f"the encoder {predictor.plan.encoder!r} cannot be exported: ONNX's output is off by {gap:.2g}"
        )
    write_whole(path, data)


def _prepare_sets(predictor: Predictor, coverage: float) -> None:
    """Computes and caches the sets' floors, so that the graph is traced with them as constants."""
    sets = predictor.steps.sets
    if len(sets.conformity) < rows_needed(coverage):
        raise InputError(f"the run has too few conformal rows for sets of the coverage {coverage:g}")
    _, caveat = sets.floors(predictor.task, coverage)
    if caveat:
        warn(caveat)


def _metadata(predictor: Predictor, input_description: dict[str, Any]) -> dict[str, Any]:
    task, sets, detector = predictor.task, predictor.steps.sets, predictor.steps.ood
    threshold = float(detector.threshold)
    coverages = [coverage for coverage in _COVERAGES if len(sets.conformity) >= rows_needed(coverage)]
    return {
        "classes": task.names,
        "multilabel": task.name == "multilabel",
        "input": input_description,
        "ood_threshold": threshold if np.isfinite(threshold) else None,
        "false_alarm_rate": detector.stated_rate(predictor.config),
        "set_floors": {coverage: sets.floors(task, coverage)[0] for coverage in coverages},
    }


def _traced(graph: _Graph, example: Tensor, encoder: str) -> Any:
    """The ONNX model of the graph. The exporter's logs and warnings are silenced."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            PYRO_LOCK,
            pyro.validation_enabled(False),
            warnings.catch_warnings(),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=["input"],
                output_names=list(graph.outputs),
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise InputError(f"the encoder {encoder!r} cannot be exported to ONNX: {cause}") from error
    finally:
        logging.disable(level)
    assert program is not None
    return program.model_proto
