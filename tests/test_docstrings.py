"""What `help()` shows: the examples run, and every parameter is described."""

import doctest
import inspect
import pydoc
import re

import pytest
from sklearn.base import clone

import pyro_vbc
import pyro_vbc.model
from pyro_vbc import Triage, VBClassifier, compare
from pyro_vbc.fit.swap import SWAPPABLE

DOCUMENTED = [pyro_vbc, pyro_vbc.model, *(getattr(pyro_vbc, name) for name in pyro_vbc.__all__)]
DOCTESTS = [test for item in DOCUMENTED for test in doctest.DocTestFinder().find(item) if test.examples]
# scikit-learn generates the `set_*` methods.
METHODS = [
    method
    for name in vars(VBClassifier)
    if not name.startswith(("_", "set_")) and callable(method := getattr(VBClassifier, name))
]


def entries(item, section):
    """The names that a numpydoc section describes, in order."""
    body = re.search(rf"^{section}\n-+\n(.*?)(?:\n\n|\Z)", inspect.getdoc(item), re.DOTALL | re.MULTILINE)
    return re.findall(r"^\**(\w+)", body[1], re.MULTILINE)


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_the_example_runs(test):
    report = []
    test.globs = {}  # an example must import what it uses, as a reader has to
    results = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not results.failed, "".join(report)


def test_examples_are_found_behind_decorators():
    names = {test.name for test in DOCTESTS}
    assert {"VBClassifier", "VBClassifier.fit", "VBClassifier.transform", "VBClassifier.load"} <= names
    assert "compare" in names


@pytest.mark.parametrize(
    "function", [*METHODS, compare, Triage.add, Triage.ask], ids=lambda function: function.__name__
)
def test_a_docstring_describes_each_parameter_and_the_result(function):
    signature = inspect.signature(function)
    assert entries(function, "Parameters") == [name for name in signature.parameters if name != "self"]
    assert signature.return_annotation is None or entries(function, "Returns")


def test_the_class_describes_each_setting_with_its_default():
    settings = clone(VBClassifier()).get_params()
    assert sorted(entries(VBClassifier, "Parameters")) == sorted(settings)
    for name, default in settings.items():
        entry = rf"^{name} : .+, default={re.escape(repr(default))}\n    \S"
        assert re.search(entry, inspect.getdoc(VBClassifier), re.MULTILINE), name


def test_the_class_describes_each_fitted_attribute(fitted, chained):
    attributes = {name for model in (fitted, chained) for name in vars(model) if name.endswith("_")}
    assert attributes <= set(entries(VBClassifier, "Attributes"))


def test_swap_names_the_settings_that_it_can_change():
    assert [name for name in SWAPPABLE if f"`{name}`" not in VBClassifier.swap.__doc__] == []


def test_drift_names_its_keys(fitted, blobs):
    assert [key for key in fitted.drift(blobs.x[:20]) if f" {key} : " not in VBClassifier.drift.__doc__] == []


def test_help_is_short_and_stands_alone():
    assert len(str(inspect.signature(VBClassifier))) < 1000
    page = pydoc.render_doc(VBClassifier, renderer=pydoc.plaintext)
    assert not re.findall(r" at 0x|Validator|docs/\w+\.md", page)
