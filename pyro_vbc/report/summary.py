"""The plain sentences with which the report opens."""

from types import ModuleType

from pyro_vbc.classifier import Classifier
from pyro_vbc.evaluation.measure import COVERAGES, Evaluation
from pyro_vbc.report.page import Element, text


def summary(classifier: Classifier, evaluation: Evaluation, wording: ModuleType) -> list[Element]:
    f = evaluation.figures
    accuracy, gap, automation = wording.headline(evaluation, f"{f['rows']:,.0f} test rows")
    held = len(classifier.steps.sets.conformity)
    sets = [
        f"Prediction sets for {coverage:.0%} hold {wording.TRUTH} in "
        f"{f[f'coverage_{coverage * 100:.0f}']:.1%} of rows, with "
        f"{f[f'set_size_{coverage * 100:.0f}']:.2f} labels on average."
        if (held + 1) * (1 - coverage) >= 1 - 1e-9
        else f"The {held} conformal rows are too few for {coverage:.0%} sets, so those hold every class."
        for coverage in COVERAGES
    ]
    if "accuracy" in f and f["set_size_90"] < 1:
        sets.append("Some sets are empty: the model is right more often than the coverage asks.")
    flag = (
        f"The OOD flag is set to mark {f['stated_false_alarm_rate']:.1%} of familiar rows, and marks "
        f"{f['false_alarm_rate']:.1%} of these."
        if held
        else "Without conformal rows the OOD flag is never raised."
    )
    few = "With so few test rows, all of these figures are rough." if f["rows"] < 200 else ""
    return [text(accuracy, gap, few), text(*automation), text(*sets, flag)]
