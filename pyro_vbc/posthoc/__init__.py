"""What is fitted after the weights, one step a file."""

from pyro_vbc.posthoc.accept import Accept
from pyro_vbc.posthoc.base import Step
from pyro_vbc.posthoc.ood import Detector
from pyro_vbc.posthoc.sets import Sets
from pyro_vbc.posthoc.shares import Shares
from pyro_vbc.posthoc.stretching import Stretching
from pyro_vbc.posthoc.temperature import Temperature
from pyro_vbc.posthoc.thresholds import Thresholds
from pyro_vbc.posthoc.top_class import TopClass

STEPS: list[type[Step]] = [Temperature, Stretching, TopClass, Thresholds, Detector, Sets, Accept, Shares]
"""In the order in which they are fitted. A step may read the outputs of those before it."""
