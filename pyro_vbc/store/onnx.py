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

from pyro_vbc.classifier import Classifier
from pyro_vbc.data.image_schema import ImageSchema
from pyro_vbc.data.table_schema import TableSchema
from pyro_vbc.distributions import diagonal_gaussian
from pyro_vbc.encoders.folding import folded
from pyro_vbc.errors import InputError, import_extra
from pyro_vbc.files import write_whole
from pyro_vbc.model import PYRO_LOCK

TOLERANCE = 1e-4
OUTPUTS = {"probabilities": "probs", "ood_score": "ood_score", "ood": "ood", "label": "decisions"}
"""The graph's outputs, and the attribute of `Prediction` behind each."""


class _Graph(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = copy.deepcopy(classifier).cpu().eval()
        self.classifier.network.encoder = folded(self.classifier.network.encoder)
        self.white = (classifier.schema.white or 1.0) if isinstance(classifier.schema, ImageSchema) else None

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        prediction = self.classifier(x if self.white is None else x / self.white)
        return tuple(getattr(prediction, name) for name in OUTPUTS.values())


def _expected_input(classifier: Classifier) -> tuple[dict[str, Any], Tensor]:
    """A description for the metadata, and five made-up rows."""
    inputs, generator = classifier.schema, torch.Generator().manual_seed(0)
    if isinstance(inputs, ImageSchema):
        shape = [inputs.channels, inputs.height, inputs.width]
        pixels = f"from 0 to {inputs.white:g}" if inputs.white else "normalised as in training"
        described: dict[str, Any] = {"layout": "NCHW", "pixels": pixels, "centre_crop": inputs.keep}
        example = torch.rand(5, *shape, generator=generator) * (inputs.white or 1)
    else:
        assert isinstance(inputs, TableSchema)
        shape = [len(inputs.fields)]
        columns = [
            {"name": f.name} | ({"categories": f.levels} if f.kind == "category" else {})
            for f in inputs.fields
        ]
        described = {"columns": columns, "category": "its position in the list", "empty": "NaN"}
        example = torch.rand(5, *shape, generator=generator).round()
    return {"name": "input", "dtype": "float32", "shape": ["batch", *shape], **described}, example


def to_onnx(classifier: Classifier, path: Path) -> None:
    """The file is written only if onnxruntime gives the same probabilities as the classifier."""
    import_extra("onnxscript", "onnx", "export")
    onnx, runtime = (import_extra(name, "onnx", "export") for name in ("onnx", "onnxruntime"))
    described, example = _expected_input(classifier)
    graph, config = _Graph(classifier).requires_grad_(False), classifier.config
    if diagonal_gaussian(graph.classifier(example).q) is None:
        raise InputError(
            f"the guide {config.name_of('guide')!r} cannot be exported: only diagonal Gaussians can"
        )
    model = _traced(graph, example[:3], classifier.plan.encoder)
    metadata = {
        "classes": classifier.task.names,
        "multilabel": classifier.task.name == "multilabel",
        "input": described,
        "ood_threshold": level if np.isfinite(level := float(classifier.steps.ood.threshold)) else None,
        "false_alarm_rate": classifier.steps.ood.stated_rate(config),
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
            f"the encoder {classifier.plan.encoder!r} cannot be exported: ONNX's output is off by {gap:.2g}"
        )
    write_whole(path, data)


def _traced(graph: nn.Module, example: Tensor, encoder: str) -> Any:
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
                output_names=list(OUTPUTS),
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
