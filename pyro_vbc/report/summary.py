"""The plain sentences and the table of classes with which the report opens."""

from collections import Counter
from types import ModuleType

from pyro_vbc.evaluation.measure import COVERAGES, MAX_ERRORS, Evaluation
from pyro_vbc.predictor.decide import REASONS, Gate
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import plots
from pyro_vbc.report.page import Element, figure, table, text
from pyro_vbc.stats.conformal import rows_needed
from pyro_vbc.utils.formatting import percent

LISTED, DRAWN = 20, 10


def summary(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[Element]:
    f = evaluation.figures
    accuracy, gap = wording.headline(predictor, evaluation, f"{f['rows']:,.0f} test rows")
    few = "With so few test rows, all of these figures are rough." if f["rows"] < 200 else ""
    return [
        text(accuracy, _missed(evaluation), few),
        *_automation(predictor, evaluation, wording),
        _each_class(predictor, evaluation),
        text(gap, *_sets(predictor, evaluation, wording)),
        text(*_flag(predictor, evaluation)),
    ]


def worst_first(evaluation: Evaluation, figure: str = "recall", sign: int = 1) -> list[str]:
    """The classes that have test rows."""
    present = [name for name, own in evaluation.classes.items() if own["rows"]]
    return sorted(
        present, key=lambda n: (sign * evaluation.classes[n][figure], -evaluation.classes[n]["rows"])
    )


def _missed(evaluation: Evaluation) -> str:
    worst = [(name, evaluation.classes[name]) for name in worst_first(evaluation)[:3]]
    parts = [
        f"{own['missed']:,} of the {own['rows']:,} rows of {name!r} ({percent(1 - own['recall'])})"
        for name, own in worst
        if own["missed"]
    ]
    return f"It misses {'; '.join(parts)}." if parts else ""


def _automation(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[Element]:
    f, rows = evaluation.figures, []
    if not evaluation.verdicts:
        return [text("This run can promise no error rate until it is recalibrated on new rows.")]
    for bound in MAX_ERRORS:
        at = f"at_{100 * bound:.0f}pct"
        verdicts = evaluation.verdicts[bound]
        if not verdicts.accept.any() and (verdicts.failed_gate == Gate.HAS_BOUND).any():
            rows.append([f"{bound:.0%}", "none can be promised", "–", "–"])
            continue
        worst = "none"
        for name in worst_first(evaluation, f"accepted_and_missed_{at}", -1)[:1]:
            total, share = (
                evaluation.classes[name]["rows"],
                evaluation.classes[name][f"accepted_and_missed_{at}"],
            )
            worst = (
                f"{round(share * total):,} of the {total:,} rows of {name!r} ({percent(share)})"
                if share
                else worst
            )
        rows.append([f"{bound:.0%}", percent(f[f"accepted_{at}"]), percent(f[f"accepted_error_{at}"]), worst])
    header = [
        f"promised {wording.ERROR}",
        "test rows automated",
        f"their {wording.ERROR}",
        "missed with no person looking, at worst",
    ]
    return [
        table(header, rows, "What can be automated"),
        text(
            f"Each promise was set on {len(predictor.steps.accept.losses):,} other rows,",
            "with 90% confidence.",
            f"It is a mean over the automated rows, so a rare {wording.CLASS} can fare far worse.",
        ),
        _refusals(evaluation),
    ]


def _refusals(evaluation: Evaluation) -> Element:
    counts = {
        bound: Counter(verdicts.failed_gate.tolist()) for bound, verdicts in evaluation.verdicts.items()
    }
    rows = [
        [REASONS[gate], *(f"{by_gate[gate]:,}" for by_gate in counts.values())]
        for gate in Gate
        if any(by_gate[gate] for by_gate in counts.values())
    ]
    header = ["first reason", *(f"test rows at {bound:.0%}" for bound in counts)]
    return (
        table(header, rows, "Why the other rows go to a person")
        if rows
        else text("No test row needs a person.")
    )


def _each_class(predictor: Predictor, evaluation: Evaluation) -> Element:
    names, noun = worst_first(evaluation), predictor.task.noun
    shares = ("recall", "precision", "coverage_90", "flagged")
    rows = [
        [name, f"{own['rows']:,}", f"{own['missed']:,}", *(percent(own[share]) for share in shares)]
        for name, own in ((name, evaluation.classes[name]) for name in names[:LISTED])
    ]
    part = f" ({LISTED} of {len(names):,}; metrics.json has all)" if len(names) > LISTED else ""
    header = ["", "test rows", "missed", "recall", "precision", "in its 90% set", "flagged as unfamiliar"]
    return table(header, rows, f"The {noun}, worst first{part}")


def _sets(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[str]:
    f, sets, sentences = evaluation.figures, predictor.steps.sets, []
    for coverage in COVERAGES:
        if (held := len(sets.conformity)) < rows_needed(coverage):
            sentences.append(
                f"The {held} conformal rows are too few for {coverage:.0%} sets, so those hold every class."
            )
            continue
        caveat, level = sets.floors(predictor.task, coverage)[1], f"{coverage * 100:.0f}"
        sentences += [
            f"Prediction sets for {coverage:.0%} hold {wording.TRUTH} in {percent(f[f'coverage_{level}'])} "
            f"of rows, with {f[f'set_size_{level}']:.2f} labels on average.",
            caveat and f"{caveat[0].upper()}{caveat[1:]}.",
        ]
    return sentences


def _flag(predictor: Predictor, evaluation: Evaluation) -> list[str]:
    f = evaluation.figures
    if not len(predictor.steps.ood.familiar_scores):
        return ["Without conformal rows the OOD flag is never raised."]
    return [
        f"The OOD flag is set to mark at most {percent(f['stated_false_alarm_rate'])} of familiar rows,",
        f"and marks {percent(f['false_alarm_rate'])} of the test rows.",
    ]


def curves(evaluation: Evaluation) -> list[Element]:
    have = {name: own for name in worst_first(evaluation) if "roc" in (own := evaluation.classes[name])}
    shown = dict(list(have.items())[:DRAWN])
    if not shown:
        return [text("The test rows hold only one class, so there are no curves.")]
    caption = "Each against all others. Dotted lines are what guessing gives."
    caption += f" The {DRAWN} that are missed most are shown." * (len(have) > DRAWN)
    rows = [[name, own["roc_auc"], own["average_precision"]] for name, own in shown.items()]
    return [
        figure(plots.class_curves(shown, len(evaluation.y)), caption),
        table(["", "ROC AUC", "average precision"], rows),
    ]
