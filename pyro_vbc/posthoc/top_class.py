"""From class probabilities to a decision."""

from torch import Tensor

from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction


class TopClass(Step):
    name, outputs, tasks = "top_class", ("decisions",), ("multiclass",)

    def forward(self, prediction: Prediction) -> tuple[Tensor, ...]:
        return (prediction.probs.argmax(-1),)
