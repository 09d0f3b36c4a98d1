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
_COVERAGES = (0.8, 0.9, 0.95, 0.99)
OUTPUTS = {"probabilities": "probs", "ood_score": "ood_score", "ood": "ood", "label": "decisions"}
"""The graph's outputs, and the attribute of `Prediction` behind each."""


class _Graph(nn.Module):
    def __init__(self, predictor: Predictor, coverage: float | None) -> None:
        super().__init__()
        self.coverage, self.outputs = coverage, OUTPUTS | ({} if coverage is None else {"set": "sets"})
        self.predictor = copy.deepcopy(predictor).cpu().eval()
        self.predictor.network.encoder = folded(self.predictor.network.encoder)
        self.white = (predictor.schema.white or 1.0) if isinstance(predictor.schema, ImageSchema) else None
        self.offsets = _offsets(predictor)
        self.bounds = _date_bounds(predictor)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x if self.offsets is None else (x - self.offsets).float()
        if self.bounds is not None:
            low, high = self.bounds
            x = torch.where(x < low, low, torch.where(x > high, high, x))  # NaN must stay NaN
        prediction = self.predictor(x if self.white is None else x / self.white, coverage=self.coverage)
        return tuple(getattr(prediction, name) for name in self.outputs.values())


def _offsets(predictor: Predictor) -> Tensor | None:
    """Where a column has one, float32 cannot hold its raw values, so the graph takes float64."""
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
    """A description for the metadata, and five made-up rows."""
    inputs, generator = predictor.schema, torch.Generator().manual_seed(0)
    if isinstance(inputs, ImageSchema):
        shape = [inputs.channels, inputs.height, inputs.width]
        pixels = f"from 0 to {inputs.white:g}" if inputs.white else "normalised as in training"
        described: dict[str, Any] = {"layout": "NCHW", "pixels": pixels, "centre_crop": inputs.keep}
        described |= dict(zip(("crop_mode", "interpolation", "border"), inputs.framing or (), strict=False))
        example = torch.rand(5, *shape, generator=generator) * (inputs.white or 1)
    else:
        assert isinstance(inputs, TableSchema)
        shape = [len(inputs.fields) + inputs.slots]
        columns = [
            {"name": f.name} | ({"categories": f.levels} if f.kind == "category" else {})
            for f in inputs.fields
        ]
        described = {"columns": columns, "category": "its position in the list", "empty": "NaN"}
        if inputs.texts:
            described["texts"] = [column.to_json() | {"slots": column.slots} for column in inputs.texts]
        example = torch.rand(5, *shape, generator=generator).round()
        example[:, len(inputs.fields) :] = 1  # a text has no gaps between its slots
    example = example if (offsets := _offsets(predictor)) is None else example + offsets
    return {
        "name": "input",
        "dtype": example.numpy().dtype.name,
        "shape": ["batch", *shape],
        **described,
    }, example


def to_onnx(predictor: Predictor, path: Path, coverage: float | None = None) -> None:
    """The file is written only if onnxruntime gives the same probabilities as the classifier.

    The sets are an output only with a `coverage`, because programs unpack the four others by position.
    """
    import_extra("onnxscript", "onnx", "export")
    onnx, runtime = (import_extra(name, "onnx", "export") for name in ("onnx", "onnxruntime"))
    described, example = _expected_input(predictor)
    sets, task, config = predictor.steps.sets, predictor.task, predictor.config
    if coverage is not None:
        if len(sets.conformity) < rows_needed(coverage):
            raise InputError(f"the run has too few conformal rows for sets of the coverage {coverage:g}")
        # The graph is traced with these floors, which are now kept.
        if caveat := sets.floors(task, coverage)[1]:
            warn(caveat)
    graph = _Graph(predictor, coverage).requires_grad_(False)
    if diagonal_gaussian(graph.predictor(example.float()).q) is None:
        raise InputError(
            f"the guide {config.name_of('guide')!r} cannot be exported: only diagonal Gaussians can"
        )
    model = _traced(graph, example[:3], predictor.plan.encoder)
    metadata = {
        "classes": predictor.task.names,
        "multilabel": predictor.task.name == "multilabel",
        "input": described,
        "ood_threshold": level if np.isfinite(level := float(predictor.steps.ood.threshold)) else None,
        "false_alarm_rate": predictor.steps.ood.stated_rate(config),
        "set_floors": {
            c: sets.floors(task, c)[0] for c in _COVERAGES if len(sets.conformity) >= rows_needed(c)
        },
    }
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported it
    data = model.SerializeToString()
    got = runtime.InferenceSession(data, providers=["CPUExecutionProvider"]).run(
        None, {"input": example.numpy()}
    )
    if not (gap := np.abs(got[0] - graph(example)[0].numpy()).max()) <= TOLERANCE:
        raise InputError(
            f"the encoder {predictor.plan.encoder!r} cannot be exported: ONNX's output is off by {gap:.2g}"
        )
    write_whole(path, data)


def _traced(graph: _Graph, example: Tensor, encoder: str) -> Any:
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
