"""Rewrites the tables and pictures of the README and the docs from experiments/results/."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from baselines import comparison
from baselines.comparison import markdown_table as markdown
from baselines.figures import Found, figure2, figure3, figure4
from batch_results import batch_tables
from label_results import accuracy_against_labels, label_tables
from latent_results import latent_tables
from runner import means, read_runs
from speed_results import speed_tables
from studies.images import Study
from studies.tables import summary
from triage_results import triage_tables

ROOT = Path(__file__).resolve().parents[1]
PAPER = {"ce": 91.68, "lvvc": 91.81, "fvvc": 91.86}
"""Table 1 of "Variational Bayes Classifier": top-1 on CIFAR-10 with ResNet-20."""
TABLE_METHODS = {
    "ours": "**pyro-vbc**",
    "catboost": "CatBoost",
    "lightgbm": "LightGBM",
    "no-latent": "Our members without the latent",
    "one-member": "Our model with one member",
}
Row = list[str]


def read_study(name: Study) -> Found:
    """Each method's "runs", with the "mean" and "spread" of their figures."""
    runs: dict[str, list[Any]] = {}
    for key, run in read_runs(name).items():
        runs.setdefault(key.split("/")[0], []).append(run)
    found: Found = {method: comparison.summary(own) | {"runs": own} for method, own in runs.items()}
    return {
        method: one | {"mean": one["figures"], "test": one["figures"], "spread": one["spread"]["figures"]}
        for method, one in found.items()
    }


def cell(figures: dict[str, Any], name: str, spread: bool = True) -> str:
    """Accuracies in percent."""
    factor, places = (100, 2) if "accuracy" in name else (1, 3)
    deviation = figures["spread"][name] if spread else None
    text = f"{figures['mean'][name] * factor:.{places}f}"
    return text if deviation is None else f"{text} ± {deviation * factor:.{places}f}"


def rows(found: Found, methods: Iterable[str], columns: dict[str, str], spread: bool = True) -> list[Row]:
    return [[f"`{m}`", *(cell(found[m], name, spread) for name in columns.values())] for m in methods]


def table(found: Found, methods: Iterable[str], columns: dict[str, str], spread: bool = True) -> str:
    return markdown(["Method", *columns], rows(found, methods, columns, spread))


def label_set_rows(data: str) -> list[Row]:
    runs: dict[str, list[list[float]]] = {}
    for key, one in read_runs("multilabel").items():
        if key.startswith(f"{data}/"):
            percents = [100 * one[name] for name in ("p_at_1", "p_at_5", "micro_f1", "macro_f1")]
            runs.setdefault(key.split("/")[1], []).append([*percents, one["joint_nll"]])

    def mean(values: tuple[float, ...]) -> str:
        return f"{np.mean(values):.2f}" + (f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else "")

    return [[f"`{method}`", *map(mean, zip(*seeds, strict=True))] for method, seeds in runs.items()]


def label_sets() -> dict[str, str]:
    columns = ["P@1", "P@5", "micro-F1", "macro-F1", "Joint NLL"]
    smaller = [
        [f"{data.capitalize()}, {method}", p_at_1, micro_f1, joint_nll]
        for data in ("bibtex", "yeast", "emotions", "flags")
        for method, p_at_1, _, micro_f1, _, joint_nll in label_set_rows(data)
    ]
    return {
        "delicious": markdown(["Delicious", *columns], label_set_rows("delicious")),
        "label-sets": markdown(["", *columns[::2]], smaller),
    }


def table_scores() -> str:
    found = summary(read_runs("tables"))
    body = [
        [
            title,
            f"{one['score']:.3f}",
            f"{one['ahead']:.0f}" if name != "catboost" else "",
            f"{100 * one['accuracy']:.2f}",
            f"{one['seconds']:.1f}",
        ]
        for name, title in TABLE_METHODS.items()
        for one in [found.loc[name]]
    ]
    return markdown(["Method", "Score", "Tables ahead of CatBoost, of 14", "Accuracy", "CPU s a fit"], body)


def each_table() -> str:
    each = means(read_runs("tables"))
    columns = {
        "CatBoost's NLL": ("catboost", "nll"),
        "Our NLL": ("ours", "nll"),
        "Coverage of 90% sets": ("ours", "coverage_90"),
        "Epistemic, a tenth of the rows": ("tenth", "epistemic"),
        "Epistemic, all rows": ("ours", "epistemic"),
        "Shuffled, by epistemic": ("ours", "auroc_epistemic"),
        "Shuffled, by entropy": ("ours", "auroc_total"),
    }
    body = [
        [
            f"`{name}`",
            *(
                f"{each.loc[(method, name), figure]:.{4 if figure == 'epistemic' else 3}f}"
                for method, figure in columns.values()
            ),
            f"{ratio:.2f}",
        ]
        for name, ratio in (each.loc["ours", "seconds"] / each.loc["catboost", "seconds"]).items()
    ]
    return markdown(["Table", *columns, "A fit, over CatBoost's time"], body)


def safety() -> dict[str, str]:
    runs = read_runs("safety")
    each = means(runs)

    def percents(*shares: float) -> Row:
        return [f"{100 * share:.1f}" if share == share else "" for share in shares]

    def flagged(one: pd.Series) -> Row:
        return percents(one["false_alarms"], one.filter(like="flagged ").max())

    cases = {
        "`segment`, without `foliage`": ("unseen", "segment"),
        "`steel_plates`, without its two rarest classes": ("unseen", "steel_plates"),
        "`page_blocks`, without its two rarest classes": ("unseen", "page_blocks"),
        "`mammography`, with shuffled columns": ("table", "mammography"),
        "CLINC150 as embeddings, and its out-of-scope queries": ("clinc", "embeddings"),
        "The same as text, with `text_encoder`": ("clinc", "text"),
    }
    unseen = [
        [title, *percents(one["caught"]), *flagged(one)]
        for title, key in cases.items()
        for one in [each.loc[key]]
    ]
    tables = [
        [
            f"`{name}`",
            *flagged(one),
            *percents(one["other_unit"]),
        ]
        for name, one in each.loc["table"].iterrows()
    ]
    broken = [
        [f"`{name}`", *percents(*each.loc[("table", name), ["blank", "emptied", "shuffled"]])]
        for name in ("segment", "adult")
    ]
    alarms = ["False alarms", "In the worst class"]
    return {
        "safety-unseen": markdown(["Case", "Unseen rows flagged", *alarms], unseen),
        "safety-broken": markdown(
            ["Accepted", "Blank rows", "One number column emptied", "Shuffled columns"],
            broken,
        ),
        "safety-tables": markdown(
            [
                "Table",
                *alarms,
                "Accepted in another unit",
            ],
            tables,
        ),
        "safety-cases": markdown(["Case", "Result"], safety_cases(runs)),
    }


def safety_cases(runs: dict[str, Any]) -> list[Row]:
    each = means(runs)
    command = pd.DataFrame([run for key, run in runs.items() if key.startswith("case/main-command/")])
    confidence = "accuracy {accuracy:.1%} at a mean confidence of {confidence:.1%}"
    label_sets = "90% sets cover {coverage_90:.1%}; false alarms {false_alarms:.1%}"
    tagged = means({key: run for key, run in read_runs("multilabel").items() if "/ours/" in key})
    drift = "drifted in {tenth_new_drifted:.0%} of splits, and without them in {drifted:.0%}"
    grouped = (
        "{drifted_of_20:.1f} of 20 batches drifted, and {moved_drifted_of_20:.1f} when every column is moved"
    )
    return [
        [
            "The README's first command, 10 seeds",
            f"false alarms {command.false_alarms.mean():.1%}, and {command.false_alarms.max():.1%} at worst; "
            f"{(command.accepted > 0.5).sum()} seeds accept over half of the rows at 2%",
        ],
        [
            "Cancers in `mammography`",
            f"{each.loc[('table', 'mammography'), 'missed 1']:.1%} are accepted as healthy",
        ],
        [
            "CLINC150, five labels a class, as embeddings",
            confidence.format(**each.loc["few-labels", "embeddings"]),
        ],
        ["The same as text", confidence.format(**each.loc["few-labels", "text"])],
        [
            "1,000 CLINC150 queries, a tenth of them out of scope",
            drift.format(**each.loc["clinc", "text"]),
        ],
        ["Simulated batches of 20 groups of 50 rows", grouped.format(**each.loc["case", "grouped"])],
        [
            "Bibtex, in [the study of label sets](#label-sets)",
            label_sets.format(**tagged.loc["bibtex", "ours"]),
        ],
        ["Delicious, in the same study", label_sets.format(**tagged.loc["delicious", "ours"])],
    ]


def promises() -> str:
    body = []
    for name, one in means(read_runs("promises")).loc["table"].iterrows():
        sizes = [f"{value:.3f}" if value == value else "" for value in one[["set_size", "crepes_set_size"]]]
        body.append([f"`{name}`", f"{100 * one.filter(like='coverage ').min():.1f}", *sizes])
    return markdown(["Table", "Coverage, worst class", "Set size", "crepes' set size"], body)


def subgroups() -> str:
    runs = pd.DataFrame(read_runs("shipping")).T
    columns = {
        f"{title}, {name}": (runs[runs.index.str.startswith(f"subgroups/{case}/")], name)
        for case, title in (("8000-rows", "8,000 training rows"), ("all-rows", "34,189 training rows"))
        for name in ("without", "with")
    }

    def row(title: str, figure: str, worst: str = "") -> Row:
        cells = []
        for splits, name in columns.values():
            shares = 100 * splits[f"{name} {figure}"]
            cells.append(f"{shares.mean():.1f}" + (f" ({shares.agg(worst):.1f})" if worst else ""))
        return [title, *cells]

    body = []
    for sex, people in (("Female", "Women"), ("Male", "Men")):
        body.append(row(f"{people} up to 50K: coverage", f"{sex} coverage 0", "min"))
        body.append(row(f"{people} over 50K: coverage", f"{sex} coverage 1", "min"))
        body.append(row(f"{people}: accepted", f"{sex} accepted"))
        body.append(row(f"{people}: errors among those", f"{sex} error", "max"))
    body.append(
        ["Classes a set", *(f"{splits[f'{name} set_size'].mean():.2f}" for splits, name in columns.values())]
    )
    return markdown(["", *columns], body)


def explanations() -> str:
    formats = {
        "Columns": "{columns:.0f}",
        "Largest gap of the sum from the probability": "{sum_gap:.5f}",
        "Largest gap from the exact values": "{largest_gap:.5f}",
        "Mean gap": "{mean_gap:.5f}",
        "Correlation with shap's": "{correlation:.2f}",
        "CPU s a row": "{seconds:.3f}",
        "shap's": "{shap_seconds:.3f}",
    }
    tables = means(read_runs("shipping")).loc["explain"]
    body = [
        [f"`{name}`", *(text.format(**one) for text in formats.values())] for name, one in tables.iterrows()
    ]
    return markdown(["Table", *formats], body)


def promise_cases() -> str:
    each = means(read_runs("promises"))
    case, telco = each.loc["case"], each.loc[("table", "telco_churn")]
    body = [
        [
            "`credit_g` with each training row five times, on fresh rows",
            "coverage {coverage:.1%}".format(**case.loc["repeated"]),
        ]
    ]
    for name, title in (
        ("zipf", "200 Zipf classes in 1,000 rows"),
        ("zipf-split", "The same with `conformal_size=0.2`"),
    ):
        body.append(
            [
                title,
                "coverage {coverage:.1%} on the known classes, {set_size:.1f} classes a set".format(
                    **case.loc[name]
                ),
            ]
        )
    body.append(
        [
            "`segment` with a tenth of its labels flipped",
            f"{case.loc['flipped', 'found']:.1%} of the lowest-ranked tenth are flipped",
        ]
    )
    for name, title in (("new", "customers of up to 6 months"), ("random", "a random batch of that size")):
        drifted, expected, true = (
            telco[f"{name}_{figure}"] for figure in ("drifted", "expected", "accuracy")
        )
        body.append(
            [
                f"`telco_churn`, {title}",
                f"drifted in {drifted:.0%} of splits; accuracy {true:.1%}, and {expected:.1%} expected",
            ]
        )
    return markdown(["Case", "Result"], body)


def photos_and_text() -> str:
    runs = read_runs("photos-and-text")
    titles = {
        "trashnet/auto": "TrashNet",
        "clinc/n-grams": 'CLINC150 with `encoder="text"`',
        "clinc/minilm": "CLINC150",
    }
    shares = {"Accuracy": "accuracy", "Linear model's": "linear_accuracy", "NLL": "nll", "ECE": "ece"}
    shares |= {
        "OOD AUROC": "auroc",
        "By our entropy": "entropy_auroc",
        "Linear model's AUROC": "linear_auroc",
    }
    body = []
    for case, title in titles.items():
        one, seeds = means(runs).loc[tuple(case.split("/"))], sum(key.startswith(case) for key in runs)
        figures = [f"{one[name]:.3f}" for name in shares.values()]
        body.append([title, str(seeds), *figures, f"{one['seconds']:.0f}", f"{one['gigabytes']:.1f}"])
    return markdown(["Data", "Seeds", *shares, "CPU s a fit", "GB"], body)


def small_images() -> str:
    each = means(read_runs("small-images")).loc["cifar10"]
    titles = {"resnet20": "`resnet20`", "default": "`fast-cnn`, no flags", "longer": "`fast-cnn`"}
    titles["wide"] = "`fast-cnn-wide`"
    body = [
        [
            title,
            *(f"{one[name]:,.0f}" for name in ("epochs", "seconds")),
            f"{one['seconds'] / each.loc['resnet20', 'seconds']:.2f}",
            f"{100 * one['accuracy']:.2f}",
            *(f"{one[name]:.3f}" for name in ("nll", "ece")),
        ]
        for case, title in titles.items()
        for one in [each.loc[case]]
    ]
    return markdown(["Encoder", "Epochs", "CPU s", "Share of ResNet-20's", "Top-1", "NLL", "ECE"], body)


def full_schedule(columns: dict[str, str]) -> dict[str, str]:
    found = read_study("cifar10-full")
    body = [
        [name, f"{PAPER[method]:.2f}" if method in PAPER else "", *cells]
        for method, (name, *cells) in zip(found, rows(found, found, columns), strict=True)
    ]
    return {
        "full-schedule": markdown(["Method", "Paper's top-1", *columns], body),
        "full-schedule-entropy": unfamiliar_entropy(found),
        "full-schedule-angles": angles({method: found[method] for method in PAPER}),
    }


def unfamiliar_entropy(found: Found) -> str:
    head = ["Method"]
    body = [[f"`{method}`"] for method in found]
    for title, data in (("CIFAR-100", "cifar100"), ("MNIST", "mnist")):
        head += [f"{title}, median entropy", f"{title}, AUROC"]
        for row, one in zip(body, found.values(), strict=True):
            quantiles = one["plots"]["curves"][data]["entropy"]
            row += [f"{np.median(quantiles):.2f}", cell(one, f"{data} entropy")]
    return markdown(head, body)


def angles(found: Found) -> str:
    each = [np.array(one["plots"]["angles"]) for one in found.values()]
    between = [own[np.triu_indices(len(own), 1)] for own in each]
    body = [
        [title, *(f"{figure(own):.0f}°" for own in between)]
        for title, figure in (("Mean", np.mean), ("Standard deviation", np.std))
    ]
    return markdown(["", *(f"`{method}`" for method in found)], body)


def shift(columns: dict[str, str]) -> str:
    """The cost is the least over the seeds, since a busy machine can only add to it."""
    found = read_study("shift")
    costs = [min(run["figures"]["predict_microseconds"] for run in one["runs"]) for one in found.values()]
    body = [[*row, f"{cost:,.0f}"] for row, cost in zip(rows(found, found, columns), costs, strict=True)]
    return markdown(["Method", *columns, "µs to predict a row"], body)


def tables() -> dict[str, str]:
    fashion, held_out, cifar = read_study("fashion"), read_study("held-out"), read_study("cifar10")
    clean = {"Top-1": "accuracy", "NLL": "nll", "ECE": "ece"}
    shifted = {"Shifted top-1": "shift accuracy", "Shifted ECE": "shift ece"}
    main = {"Shifted top-1": "shift main_accuracy", "Shifted ECE": "shift main_ece"}
    unseen = {"By entropy": "held-out entropy", "By our score": "held-out default"}
    unseen["By `input_distance` alone"] = "held-out input_distance"
    far = {
        f"{data}, by {title}": f"{data.lower().replace('-', '')} {score}"
        for data in ("CIFAR-100", "MNIST")
        for title, score in (("entropy", "entropy"), ("our score", "default"))
    }
    by = {"OOD AUROC by entropy": "mnist entropy", "by our score": "mnist default"}
    return {
        "shift": shift(clean | main | by),
        "small-images": small_images(),
        **full_schedule(clean | main),
        "fashion": table(fashion, ("ce", "lvvc", "fvvc", "lvvc-literal", "mc-dropout"), clean | shifted),
        "held-out": table(held_out, held_out, unseen),
        "cifar10": table(cifar, cifar, clean | {"Raw ECE": "raw_ece"} | main | far),
        **label_sets(),
        "table-scores": table_scores(),
        "each-table": each_table(),
        "photos-and-text": photos_and_text(),
        "angles": angles(read_study("mnist")),
        **latent_tables(),
        **speed_tables(),
        **safety(),
        **label_tables(),
        **batch_tables(),
        **triage_tables(),
        "promises": promises(),
        "promise-cases": promise_cases(),
        "subgroups": subgroups(),
        "explanations": explanations(),
    }


def filled(page: str, made: dict[str, str]) -> str:
    """A table stands between <!-- its name --> and <!-- end -->."""
    pattern = r"<!-- ([\w-]+) -->\n.*?<!-- end -->"
    return re.sub(pattern, lambda m: f"<!-- {m[1]} -->\n{made[m[1]]}\n<!-- end -->", page, flags=re.DOTALL)


def main() -> None:
    made = tables()
    full = read_study("cifar10-full")
    as_in_the_paper = {method: full[method] for method in ("ce-raw", "ce", "lvvc-raw", "fvvc-raw")}
    for page in (ROOT / "README.md", ROOT / "docs" / "results.md"):
        page.write_text(filled(page.read_text("utf-8"), made), "utf-8")
    pictures = {
        "few-labels": accuracy_against_labels(),
        "shift": figure2(read_study("shift")),
        "ood-cifar100": figure3(as_in_the_paper, "cifar100"),
        "ood-mnist": figure3(as_in_the_paper, "mnist"),
        "angles": figure4(read_study("mnist")),
    }
    for name, figure in pictures.items():
        figure.savefig(ROOT / "docs" / "figures" / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()
