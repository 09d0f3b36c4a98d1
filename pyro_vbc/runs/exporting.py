"""A run as an ONNX model: preprocessing, encoder, draws, temperature and OOD score in one graph."""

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

from pyro_vbc.data.image_schema import ImageSchema
from pyro_vbc.distributions import diagonal_gaussian
from pyro_vbc.errors import InputError, import_extra
from pyro_vbc.files import write_whole
from pyro_vbc.model import PYRO_LOCK
from pyro_vbc.runs.predictor import mean_probs
from pyro_vbc.runs.run import Run

TOLERANCE = 1e-4


class _Shipped(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.encoder, self.state = run.predictor.encoder, run.state
        self.white = (run.schema.inputs.white or 1.0) if isinstance(run.schema.inputs, ImageSchema) else None
        self.level = min(run.alarm[0], torch.finfo().max)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        network, detector = self.state.network, self.state.detector
        features, early = self.encoder.views(self.encoder.stem(x if self.white is None else x / self.white))
        q = network.q(features)
        probs = mean_probs(q, network.likelihood, self.state.noise)
        score = detector(detector.parts(network.likelihood.entropy(probs), features, early))
        return probs, score, score > self.level, network.likelihood.decide(probs, q.mean)


def _expected_input(run: Run) -> tuple[dict[str, Any], Tensor]:
    """A description for the metadata, and five made-up rows."""
    inputs, generator = run.schema.inputs, torch.Generator().manual_seed(0)
    if isinstance(inputs, ImageSchema):
        shape = [inputs.channels, inputs.height, inputs.width]
        pixels = f"from 0 to {inputs.white:g}" if inputs.white else "normalised as in training"
        described: dict[str, Any] = {"layout": "NCHW", "pixels": pixels, "centre_crop": inputs.keep}
        example = torch.rand(5, *shape, generator=generator) * (inputs.white or 1)
    else:
        shape = [len(inputs.used)]
        columns = [{"name": c.name} | ({"categories": c.levels} if c.levels else {}) for c in inputs.used]
        described = {"columns": columns, "category": "its position in the list", "empty": "NaN"}
        example = torch.rand(5, *shape, generator=generator).round()
    return {"name": "input", "dtype": "float32", "shape": ["batch", *shape], **described}, example


def to_onnx(run: Run, path: Path) -> None:
    """The file is written only if onnxruntime gives the same answers as the run."""
    import_extra("onnxscript", "onnx", "export")
    onnx, runtime = (import_extra(name, "onnx", "export") for name in ("onnx", "onnxruntime"))
    described, example = _expected_input(run)
    shipped = copy.deepcopy(_Shipped(run)).cpu().eval().requires_grad_(False)
    if diagonal_gaussian(shipped.state.network.q(torch.zeros(2, run.blueprint.dim))) is None:
        raise InputError(f"the guide {run.config.guide!r} cannot be exported: only diagonal Gaussians can")
    model = _traced(shipped, example[:3], run.blueprint.encoder)
    level, rate = run.alarm
    metadata = {
        "classes": run.schema.labels.names,
        "multilabel": run.schema.labels.multilabel,
        "input": described,
        "ood_threshold": level if np.isfinite(level) else None,
        "false_alarm_rate": rate,
    }
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported it
    data = model.SerializeToString()
    got = runtime.InferenceSession(data, providers=["CPUExecutionProvider"]).run(
        None, {"input": example.numpy()}
    )
    if not (gap := np.abs(got[0] - shipped(example)[0].numpy()).max()) <= TOLERANCE:
        raise InputError(
            f"the encoder {run.blueprint.encoder!r} cannot be exported: ONNX's answers are off by {gap:.2g}"
        )
    write_whole(path, data)


def _traced(shipped: nn.Module, example: Tensor, encoder: str) -> Any:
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
                shipped,
                (example,),
                input_names=["input"],
                output_names=["probabilities", "ood_score", "ood", "label"],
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
