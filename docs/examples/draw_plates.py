"""Draws the sites and plates of the model as it trains. It needs Graphviz's `dot` program.

python docs/examples/draw_plates.py plates.png
"""

import io
import sys

import numpy as np
import pyro
import torch
from matplotlib import pyplot

from pyro_vbc import VBClassifier
from pyro_vbc.data.targets import UNLABELLED, Beliefs, Targets
from pyro_vbc.model import Features

MEMBERS = 2
X = np.random.default_rng(0).normal(size=(100, 3))


def plates(y: np.ndarray, targets: Targets) -> np.ndarray:
    """A picture of the model of a classifier that was fitted to the labels y."""
    network = VBClassifier(members=MEMBERS, epochs=1, label_layers=2, device="cpu").fit(X, y).module_
    features = Features(network.encoder(network.as_tensor(X[:4])))
    graph = pyro.render_model(network.model, model_args=(features, targets))
    graph.attr(dpi="150")
    return pyplot.imread(io.BytesIO(graph.pipe("png")))


classes = torch.zeros(MEMBERS, 4, dtype=torch.long)
beliefs = Beliefs.of(torch.full((4, 3), 1 / 3))
pictures = {
    "Labelled rows": plates(X.argmax(1), Targets(classes)),
    "The class is latent": plates(X.argmax(1), Targets(classes + UNLABELLED, beliefs=beliefs)),
    "Label sets, in two layers": plates(X.mean(1, keepdims=True) < X, Targets(torch.zeros(MEMBERS, 4, 3))),
}
widths = [picture.shape[1] / picture.shape[0] for picture in pictures.values()]
figure, axes = pyplot.subplots(1, 3, figsize=(9, 4.5), width_ratios=widths, layout="constrained")
for axis, (title, picture) in zip(axes, pictures.items(), strict=True):
    axis.imshow(picture)
    axis.set_title(title)
    axis.axis("off")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "plates.png", dpi=90)
