"""The Variational Bayes Classifier in Pyro.

Start with `VBClassifier`, a scikit-learn estimator for tables, texts and images. `Triage` gets every row
answered, by people or by the model. `compare` measures several fitted classifiers.
To write your own part, subclass `Guide`, `Prior` or `Likelihood`, and test it with `check_part`.
`plot` draws the pictures of the report.
"""

# ruff: noqa: F401
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyro_vbc.comparison import compare
    from pyro_vbc.errors import DataWarning, InputError, TrainingDiverged
    from pyro_vbc.estimator import VBClassifier
    from pyro_vbc.evaluation.draws import Draws
    from pyro_vbc.inference.base import Guide, Likelihood, Prior
    from pyro_vbc.plugins.checks import check_part
    from pyro_vbc.triage.work import Triage

__version__ = "0.1.0"

# In a checkout, guides/ lies beside this package. A wheel holds it inside.
_here = Path(__file__).resolve().parent
if not (_here / "guides").is_dir() and (_here.parent / "guides").is_dir():
    __path__.append(str(_here.parent))

# Resolved on first use, so that `pyro-vbc --help` does not import torch.
_MODULE_OF = {
    "VBClassifier": "estimator",
    "Triage": "triage.work",
    "compare": "comparison",
    "check_part": "plugins.checks",
    "Guide": "inference.base",
    "Prior": "inference.base",
    "Likelihood": "inference.base",
    "Draws": "evaluation.draws",
    "DataWarning": "errors",
    "InputError": "errors",
    "TrainingDiverged": "errors",
}
__all__ = sorted([*_MODULE_OF, "plot"])


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("pyro_vbc.plot")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'pyro_vbc' has no attribute {name!r}")
    return getattr(import_module(f"pyro_vbc.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
