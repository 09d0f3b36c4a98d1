"""What is fitted after the weights and saved with them, one step a file."""

from pyro_vbc.predictor.posthoc.accept import Accept
from pyro_vbc.predictor.posthoc.base import Step
from pyro_vbc.predictor.posthoc.density import Density
from pyro_vbc.predictor.posthoc.drift_reference import DriftReference
from pyro_vbc.predictor.posthoc.ood import Detector
from pyro_vbc.predictor.posthoc.sets import Sets
from pyro_vbc.predictor.posthoc.thresholds import Thresholds

STEPS: list[type[Step]] = [Thresholds, Detector, Sets, Accept, DriftReference, Density]
"""In the order in which they are fitted. A step may read the outputs of those before it."""
