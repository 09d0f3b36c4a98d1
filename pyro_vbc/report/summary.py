"""The plain sentences with which the report opens."""

import numpy as np

from pyro_vbc.analysis import calibration, metrics
from pyro_vbc.report.page import Block, text
from pyro_vbc.runs.evaluating import COVERAGES, Evaluation
from pyro_vbc.runs.run import Run


def summary(run: Run, evaluation: Evaluation, confidence: np.ndarray, loss: np.ndarray) -> list[Block]:
    f, single = evaluation.figures, evaluation.y.ndim == 1
    rows = f"{f['rows']:,.0f} test rows"
    if single:
        accuracy = f"The model is right on {f['accuracy']:.1%} of {rows}."
        gap = (
            f"Its confidence is off by {100 * f['ece']:.1f} points on average "
            f"({100 * f['raw_ece']:.1f} before calibration)."
        )
        steps = [(risk, *calibration.automation(confidence, loss, risk)) for risk in metrics.RISKS]
        steps = steps[:1] if steps[0][1] == 1 else [step for step in steps if step[1] >= 0.01]
        automation = [
            f"Acting only on a confidence of {floor:.1%} or more would have automated "
            f"{share:.0%} of these rows "
            f"with at most {risk:.0%} errors."
            if share < 1
            else f"Automating every row gives at most {risk:.0%} errors."
            for risk, share, floor in steps
        ] or [
            f"No confidence level keeps the errors within {metrics.RISKS[-1]:.0%}, so "
            "little can be automated."
        ]
    else:
        accuracy = (
            f"On {rows}, the likeliest label is right {f['p_at_1']:.1%} of the time, "
            f"and micro-F1 is {f['micro_f1']:.1%}."
        )
        gap = (
            "The probabilities of each row's five likeliest labels are off by "
            f"{100 * f['ece_top5']:.1f} points on average."
        )
        half = 1 - calibration.risk_coverage(confidence, loss)[1][[(len(loss) - 1) // 2, -1]]
        automation = [
            f"Automating the more confident half of the rows gives a mean F1 of {half[0]:.1%}, "
            f"against {half[1]:.1%} for all."
        ]
    held = len(run.state.conformity)
    sets = [
        f"Prediction sets for {coverage:.0%} hold {'the true class' if single else 'all true labels'} in "
        f"{f[f'coverage_{coverage * 100:.0f}']:.1%} of rows, with "
        f"{f[f'set_size_{coverage * 100:.0f}']:.2f} labels on average."
        if (held + 1) * (1 - coverage) >= 1 - 1e-9
        else f"The {held} conformal rows are too few for {coverage:.0%} sets, so those hold every class."
        for coverage in COVERAGES
    ]
    if single and f["set_size_90"] < 1:
        sets.append("Some sets are empty: the model is right more often than the coverage asks.")
    flag = (
        f"The OOD flag is set to mark {f['stated_false_alarm_rate']:.1%} of familiar rows, and marks "
        f"{f['false_alarm_rate']:.1%} of these."
        if held
        else "Without conformal rows the OOD flag is never raised."
    )
    few = "With so few test rows, all of these figures are rough." if f["rows"] < 200 else ""
    return [text(accuracy, gap, few), text(*automation), text(*sets, flag)]
