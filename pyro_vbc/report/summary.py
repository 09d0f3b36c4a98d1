"""The plain sentences and the table of classes with which the report opens."""

from collections import Counter
from types import ModuleType

from pyro_vbc.evaluation.measure import COVERAGES, MAX_ERRORS, Evaluation
from pyro_vbc.predictor.policy import REASONS, Gate
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import plots
from pyro_vbc.report.page import Element, figure, table, text
from pyro_vbc.stats.conformal import rows_needed
from pyro_vbc.utils.formatting import percent

LISTED = 20
"""The most classes that the table lists."""
DRAWN = 10
"""The most classes whose curves are drawn."""


def summary(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[Element]:
    """`wording` is the task's module: `multiclass` or `multilabel`."""
    rows = evaluation.figures["rows"]
    accuracy, calibration = wording.headline(predictor, evaluation, f"{rows:,.0f} test rows")
    caveat = "With so few test rows, all of these figures are rough." if rows < 200 else ""
    return [
        text(accuracy, _missed(evaluation), caveat),
        *_automation(predictor, evaluation, wording),
        _each_class(predictor, evaluation),
        text(calibration, *_sets(predictor, evaluation, wording)),
        text(*_flag(predictor, evaluation)),
    ]


def worst_first(evaluation: Evaluation, metric: str = "recall", higher_is_worse: bool = False) -> list[str]:
    """The names of the classes that have test rows, worst first. Ties go to the larger class."""
    classes = evaluation.classes
    sign = -1 if higher_is_worse else 1
    present = [name for name in classes if classes[name]["rows"]]
    return sorted(present, key=lambda name: (sign * classes[name][metric], -classes[name]["rows"]))


def _missed(evaluation: Evaluation) -> str:
    parts = []
    for name in worst_first(evaluation)[:3]:
        figures = evaluation.classes[name]
        if figures["missed"]:
            share = percent(1 - figures["recall"])
            parts.append(f"{figures['missed']:,} of the {figures['rows']:,} rows of {name!r} ({share})")
    return f"It misses {'; '.join(parts)}." if parts else ""


def _automation(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[Element]:
    if not evaluation.verdicts:
        return [text("This run can promise no error rate until it is recalibrated on new rows.")]
    rows = [_automation_row(evaluation, bound) for bound in MAX_ERRORS]
    header = [
        f"{'asked' if evaluation.drift else 'promised'} {wording.ERROR}",
        "test rows automated",
        f"their {wording.ERROR}",
        "missed with no person looking, at worst",
    ]
    promise = text(
        f"Each promise was set on {len(predictor.steps.accept.losses):,} other rows,",
        "with 90% confidence.",
        f"It is a mean over the automated rows, so a rare {wording.CLASS} can fare far worse.",
    )
    if evaluation.drift:
        promise = text(f"These rows have drifted, so no rate is promised: {'; '.join(evaluation.drift)}.")
    return [table(header, rows, "What can be automated"), promise, _refusals(evaluation)]


def _automation_row(evaluation: Evaluation, bound: float) -> list[str]:
    verdicts = evaluation.verdicts[bound]
    if not verdicts.accept.any() and (verdicts.failed_gate == Gate.HAS_BOUND).any():
        return [f"{bound:.0%}", "none can be promised", "–", "–"]
    suffix = f"at_{100 * bound:.0f}pct"
    return [
        f"{bound:.0%}",
        percent(evaluation.figures[f"accepted_{suffix}"]),
        percent(evaluation.figures[f"accepted_error_{suffix}"]),
        _worst_class(evaluation, f"accepted_and_missed_{suffix}"),
    ]


def _worst_class(evaluation: Evaluation, metric: str) -> str:
    """Describes the class in which `metric`, a share of its rows, is highest."""
    names = worst_first(evaluation, metric, higher_is_worse=True)
    share = evaluation.classes[names[0]][metric] if names else 0
    if not share:
        return "none"
    total = evaluation.classes[names[0]]["rows"]
    return f"{round(share * total):,} of the {total:,} rows of {names[0]!r} ({percent(share)})"


def _refusals(evaluation: Evaluation) -> Element:
    counts = {
        bound: Counter(verdicts.failed_gate.tolist()) for bound, verdicts in evaluation.verdicts.items()
    }
    rows = [
        [REASONS[gate], *(f"{by_gate[gate]:,}" for by_gate in counts.values())]
        for gate in Gate
        if any(by_gate[gate] for by_gate in counts.values())
    ]
    if not rows:
        return text("No test row needs a person.")
    header = ["first reason", *(f"test rows at {bound:.0%}" for bound in counts)]
    return table(header, rows, "Why the other rows go to a person")


def _each_class(predictor: Predictor, evaluation: Evaluation) -> Element:
    names = worst_first(evaluation)
    rows = []
    for name in names[:LISTED]:
        figures = evaluation.classes[name]
        shares = [percent(figures[share]) for share in ("recall", "precision", "coverage_90", "flagged")]
        rows.append([name, f"{figures['rows']:,}", f"{figures['missed']:,}", *shares])
    caption = f"The {predictor.task.noun}, worst first"
    if len(names) > LISTED:
        caption += f" ({LISTED} of {len(names):,}; metrics.json has all)"
    header = ["", "test rows", "missed", "recall", "precision", "in its 90% set", "flagged as unfamiliar"]
    return table(header, rows, caption)


def _sets(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[str]:
    sets = predictor.steps.sets
    rows = len(sets.conformity)
    sentences = []
    for coverage in COVERAGES:
        if rows < rows_needed(coverage):
            sentences.append(
                f"The {rows} conformal rows are too few for {coverage:.0%} sets, so those hold every class."
            )
            continue
        level = f"{coverage * 100:.0f}"
        covered = evaluation.figures[f"coverage_{level}"]
        set_size = evaluation.figures[f"set_size_{level}"]
        sentences.append(
            f"Prediction sets for {coverage:.0%} hold {wording.TRUTH} in {percent(covered)} of rows, "
            f"with {set_size:.2f} labels on average."
        )
        caveat = sets.floors(predictor.task, predictor.schema.subgroups, coverage)[1]
        if caveat:
            sentences.append(f"{caveat[0].upper()}{caveat[1:]}.")
    return sentences


def _flag(predictor: Predictor, evaluation: Evaluation) -> list[str]:
    if not len(predictor.steps.ood.familiar_scores):
        return ["Without conformal rows the OOD flag is never raised."]
    stated_rate = evaluation.figures["stated_false_alarm_rate"]
    return [
        f"The OOD flag is set to mark at most {percent(stated_rate)} of familiar rows,",
        f"and marks {percent(evaluation.figures['false_alarm_rate'])} of the test rows.",
    ]


def curves(evaluation: Evaluation) -> list[Element]:
    """The ROC and precision–recall curves of the classes with the lowest recall."""
    with_curves = [name for name in worst_first(evaluation) if "roc" in evaluation.classes[name]]
    shown = {name: evaluation.classes[name] for name in with_curves[:DRAWN]}
    if not shown:
        return [text("The test rows hold only one class, so there are no curves.")]
    caption = "Each against all others. Dotted lines are what guessing gives."
    if len(with_curves) > DRAWN:
        caption += f" The {DRAWN} that are missed most are shown."
    rows = [[name, figures["roc_auc"], figures["average_precision"]] for name, figures in shown.items()]
    return [
        figure(plots.class_curves(shown, len(evaluation.y)), caption),
        table(["", "ROC AUC", "average precision"], rows),
    ]
