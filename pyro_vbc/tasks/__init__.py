"""The two tasks. Whatever differs between one class a row and a set of labels is decided in this package."""

from typing import Any

from pyro_vbc.data.examples import Examples
from pyro_vbc.tasks.base import Task
from pyro_vbc.tasks.multiclass import Multiclass
from pyro_vbc.tasks.multilabel import Multilabel


def task_of(examples: Examples) -> Task:
    assert examples.labels is not None
    return (Multilabel if examples.labels.ndim == 2 else Multiclass).fit(examples)


def task_from_json(saved: dict[str, Any]) -> Task:
    return {kind.name: kind for kind in (Multiclass, Multilabel)}[saved["task"]](
        saved["classes"], saved["dtype"]
    )
