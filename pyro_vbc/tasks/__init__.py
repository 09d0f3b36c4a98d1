"""The two tasks. Whatever differs between one class a row and a set of labels is decided in this package."""

from typing import Any

from pyro_vbc.data.examples import Examples
from pyro_vbc.tasks.base import Task
from pyro_vbc.tasks.multiclass import Multiclass
from pyro_vbc.tasks.multilabel import Multilabel


def task_of(examples: Examples) -> Task:
    """The task that fits these examples, with their declared classes or else those of their labels."""
    has_label_sets = examples.labels is not None and examples.labels.ndim == 2
    task_class = Multilabel if has_label_sets else Multiclass
    return task_class.fit(examples)


def task_from_json(saved: dict[str, Any]) -> Task:
    """The inverse of `Task.to_json`."""
    task_classes = {cls.name: cls for cls in (Multiclass, Multilabel)}
    return task_classes[saved["task"]](saved["classes"], saved["dtype"])
