"""A classifier as an ONNX model: preprocessing, encoder, draws, temperature and OOD score in one graph."""

import contextlib
import copy
import io
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor, nn

from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.privacy import is_hashed
from pyro_vbc.data.subgroups import UNSEEN
from pyro_vbc.data.tables.columns.category import NEW_CATEGORY
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.encoders.backbone_stem import BackboneStem
from pyro_vbc.errors import InputError, import_extra, listing, warn
from pyro_vbc.inference.distributions import diagonal_gaussian
from pyro_vbc.predictor.fast.batchnorm import folded
from pyro_vbc.predictor.policy import ACCEPTED, Evidence, Policy
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.shortfall import warn_if_nothing_can_be_accepted
from pyro_vbc.stats.conformal import rows_needed
from pyro_vbc.utils.devices import PYRO_LOCK
from pyro_vbc.utils.files import write_whole

TOLERANCE = 1e-4
MAX_BYTES = 2_000_000_000
"""Protocol Buffers holds 2 GiB, and the graph itself needs some of that."""
_COVERAGES = (0.8, 0.9, 0.95, 0.99)
OUTPUTS = ("probabilities", "ood_score", "ood", "label")
LEFT_TO_CALLER = (
    "The output accept has every gate of decide but the one on malformed rows, since the graph takes "
    "numbers: send a row that you cannot parse to a person. The graph does not check a batch for drift."
)


class _Graph(nn.Module):
    """The module that is traced. It also does the arithmetic that the schema does before the encoder."""

    def __init__(
        self, predictor: Predictor, coverage: float | None, max_error: float | None, costs: np.ndarray | None
    ) -> None:
        super().__init__()
        self.outputs = list(OUTPUTS)
        if coverage is not None:
            self.outputs.append("set")
        if max_error is not None:
            self.outputs.append("accept")
        self.inputs = ["input"]
        if len(self.outputs) > len(OUTPUTS):
            self.policy = _policy(predictor, 0.9 if coverage is None else coverage, max_error, costs)
            if predictor.schema.subgroups is not None:
                self.inputs.append("subgroup")
        else:
            self.policy = copy.deepcopy(predictor.quiet_policy(costs=costs))
        self.predictor = copy.deepcopy(predictor).cpu().eval()
        self.predictor.network.encoder = folded(self.predictor.network.encoder)
        stem = self.predictor.network.encoder.stem
        if isinstance(stem, BackboneStem):  # the graph is float32, and is checked against this copy
            stem.in_bfloat16 = False
        self.white = (predictor.schema.white or 1.0) if isinstance(predictor.schema, ImageSchema) else None
        self.offsets = _offsets(predictor)
        self.bounds = _date_bounds(predictor)

    def forward(self, x: Tensor, subgroup: Tensor | None = None) -> tuple[Tensor, ...]:
        if self.offsets is not None:
            x = (x - self.offsets).float()
        if self.bounds is not None:
            low, high = self.bounds
            x = torch.where(x < low, low, torch.where(x > high, high, x))  # NaN must stay NaN
        if self.white is not None:
            x = x / self.white
        prediction = self.predictor(x)
        label = self.policy.answers(prediction.probs, prediction.decisions)
        outputs = [prediction.probs, prediction.ood_score, prediction.ood, label]
        if len(self.outputs) > len(OUTPUTS):
            outputs += self._sets_and_accept(x, prediction, subgroup)
        return tuple(outputs)

    def _sets_and_accept(self, x: Tensor, prediction: Prediction, subgroup: Tensor | None) -> list[Tensor]:
        """Whichever of these two outputs the graph has."""
        if subgroup is None:
            subgroup = torch.zeros_like(prediction.ood_score, dtype=torch.int64)
        else:
            subgroup = subgroup.where((subgroup >= 0) & (subgroup < len(self.policy.floors) - 1), UNSEEN)
        outputs = []
        if "set" in self.outputs:
            outputs.append(prediction.steps.sets.of(prediction.probs, self.policy.floors[subgroup]))
        if "accept" in self.outputs:
            limits = self.predictor.summary.cell_limits
            evidence = Evidence.of(
                prediction.task, prediction.probs, prediction.decisions, prediction.ood_score, subgroup
            )._replace(
                is_well_formed=x.flatten(1).isinf().sum(1) == 0,
                cell_fault=limits(x) if limits.is_fitted else None,
                is_cheapest=self.policy.is_cheapest(prediction.probs, prediction.decisions),
            )
            outputs.append(self.policy(evidence) == ACCEPTED)
        return outputs


def _policy(
    predictor: Predictor, coverage: float, max_error: float | None, costs: np.ndarray | None
) -> Policy:
    if len(predictor.steps.sets.conformity) < rows_needed(coverage):
        raise InputError(f"the run has too few conformal rows for sets of the coverage {coverage:g}")
    policy = predictor.policy(coverage, max_error, costs)
    if max_error is not None:
        warn_if_nothing_can_be_accepted(predictor, policy, max_error)
    return copy.deepcopy(policy)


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
    details["new_category"] = NEW_CATEGORY
    private = [column["name"] for column in columns if any(map(is_hashed, column.get("categories", ())))]
    if private:
        warn(
            f"some categories of {listing(private)} are free text or name one row, so the file lists them as "
            "hashes: look them up as docs/runs.md shows"
        )
    if schema.texts:
        details["texts"] = [column.to_json() | {"slots": column.slots} for column in schema.texts]
    example = torch.rand(5, len(schema.fields) + schema.slots, generator=generator).round()
    example[:, len(schema.fields) :] = 1  # A text has no gaps between its slots.
    return details, example


def to_onnx(
    predictor: Predictor,
    path: Path,
    coverage: float | None = None,
    max_error: float | None = None,
    costs: np.ndarray | None = None,
) -> None:
    """The file is written only if onnxruntime gives the same probabilities as the classifier.

    The sets are an output only with a `coverage`, and `accept` only with a `max_error`, because programs
    unpack the four others by position. With `costs` [true class, answer], the label is the cheapest.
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
    graph = _Graph(predictor, coverage, max_error, costs).requires_grad_(False)
    feed = {"input": example}
    if "subgroup" in graph.inputs:
        feed["subgroup"] = torch.zeros(len(example), dtype=torch.int64)
    if diagonal_gaussian(graph.predictor(example.float()).q) is None:
        raise InputError(
            f"the guide {predictor.config.name_of('guide')!r} cannot be exported: only diagonal Gaussians can"
        )
    # This pass also draws any global latents, which the traced graph then holds as constants.
    our_probs = graph(*feed.values())[0].numpy()
    model = _traced(graph, tuple(values[:3] for values in feed.values()), predictor.plan.encoder)
    metadata = _metadata(predictor, input_description)
    if max_error is not None:
        metadata["max_error"] = max_error
    if costs is not None:
        metadata["costs"] = costs.tolist()
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported it
    data = model.SerializeToString()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    onnx_probs = session.run(None, {name: values.numpy() for name, values in feed.items()})[0]
    gap = np.abs(onnx_probs - our_probs).max()
    if np.isnan(gap) or gap > TOLERANCE:
        raise InputError(
            f"the encoder {predictor.plan.encoder!r} cannot be exported: ONNX's output is off by {gap:.2g}"
        )
    write_whole(path, data)


def _metadata(predictor: Predictor, input_description: dict[str, Any]) -> dict[str, Any]:
    task, sets, detector = predictor.task, predictor.steps.sets, predictor.steps.ood
    threshold = float(detector.threshold)
    coverages = [coverage for coverage in _COVERAGES if len(sets.conformity) >= rows_needed(coverage)]
    subgroups = predictor.schema.subgroups
    floors = {coverage: sets.floors(task, subgroups, coverage)[0].tolist() for coverage in coverages}
    metadata = {
        "classes": task.names,
        "multilabel": task.name == "multilabel",
        "input": input_description,
        "ood_threshold": threshold if np.isfinite(threshold) else None,
        "false_alarm_rate": detector.stated_rate(predictor.config),
        "set_floors": {coverage: table[-1] for coverage, table in floors.items()},
    }
    if subgroups is not None:
        by_subgroup = {coverage: table[:-1] for coverage, table in floors.items()}
        metadata["subgroups"] = asdict(subgroups) | {"set_floors": by_subgroup}
    return metadata


def _traced(graph: _Graph, example: tuple[Tensor, ...], encoder: str) -> Any:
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
                example,
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_shapes=({0: torch.export.Dim("batch")},) * len(example),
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
