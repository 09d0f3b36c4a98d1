"""The tables and the picture of the studies of ordered classes, noisy labels and few labels."""

import pandas as pd
from baselines.comparison import markdown_table
from matplotlib.figure import Figure
from runner import means, read_runs
from studies.names import LABELS_A_CLASS

_PEERS = ("linear", "spreading", "self_training")
_POOLS = {"even": "CLINC150", "skewed": "CLINC150, skewed", "trashnet": "TrashNet"}
_CURVES = {
    "chosen": "Chosen by `suggest`, with the pool",
    "random with pool": "At random, with the pool",
    "random": "At random, labels alone",
}


def _means(study: str) -> pd.DataFrame:
    return means(read_runs(study))


def _percent(share: float) -> str:
    return "" if pd.isna(share) else f"{100 * share:.1f}"


def _ordered(found: pd.DataFrame) -> str:
    names = ("ranked_probability_score", "mean_absolute_error", "quadratic_kappa")
    body = [
        [f"`{table}`", f"`{method}`", *(f"{found.loc[table, method][name]:.4f}" for name in names)]
        for table in ("wine_quality", "eucalyptus")
        for method in ("ordinal", "categorical", "catboost")
    ]
    return markdown_table(
        ["Table", "Method", "Ranked probability score", "Mean absolute error", "Kappa"], body
    )


def _noisy(found: pd.DataFrame) -> str:
    cases = {
        "digits clean": "Digits, no wrong label",
        "digits next": "Digits, wrong labels are the next digit",
        "digits any": "Digits, wrong labels are any other digit",
        "music": "Music, with real raters",
    }
    body = [
        [
            title,
            _percent(found.loc[case, "categorical"]["accuracy"]),
            *map(_percent, found.loc[case, "noisy"][["accuracy", "inferred", "rate", "true_rate"]]),
        ]
        for case, title in cases.items()
    ]
    peer = found.loc["music", "dawid-skene"]
    body.append(
        [
            "Music, after crowd-kit's Dawid–Skene",
            _percent(peer["accuracy"]),
            "",
            _percent(peer["inferred"]),
            "",
            "",
        ]
    )
    header = [
        "Data",
        "Top-1, `categorical`",
        "Top-1, `noisy`",
        "Inferred labels right",
        "Noise found",
        "True noise",
    ]
    return markdown_table(header, body)


def _six_raters(found: pd.DataFrame) -> str:
    body = []
    for name, title in {"digits": "Digits", "segment": "`segment`"}.items():
        case = found.loc[f"six raters {name}"]
        accuracies = map(_percent, case["accuracy"][["clean", "categorical", "noisy"]])
        body.append([title, *accuracies, *map(_percent, case.loc["noisy"][["mean_gap", "largest_gap"]])])
    gaps = ["Mean gap in a rater's error rate", "Largest gap"]
    return markdown_table(["Top-1", "Clean labels", "`categorical`", "`noisy`", *gaps], body)


def _clean_labels(found: pd.DataFrame) -> str:
    accuracies = found["accuracy"].unstack().filter(regex="^clean ", axis=0).rename(lambda name: name[6:])
    gaps = accuracies["noisy"] - accuracies["categorical"]
    tables = accuracies.drop(["sms_spam", "mixed"])
    worst = gaps[tables.index].idxmin()
    cases = {
        f"Mean of {len(tables)} tables": tables.mean(),
        f"The worst of them, `{worst}`": tables.loc[worst],
        "SMS spam": accuracies.loc["sms_spam"],
        "SMS spam, with a made-up number and date": accuracies.loc["mixed"],
    }
    body = [[title, *map(_percent, case[["categorical", "noisy"]])] for title, case in cases.items()]
    return markdown_table(["Top-1 with clean labels", "`categorical`", "`noisy`"], body)


def _pools(found: pd.DataFrame) -> str:
    body = [
        [
            title,
            _percent(found.loc[case, "without"]["accuracy"]),
            *map(_percent, found.loc[case, "with pool"][["accuracy", "confidence"]]),
            *map(_percent, found.loc[case, "peers"][list(_PEERS)]),
        ]
        for case, title in _POOLS.items()
    ]
    ours = ["Ours, labels alone", "Ours, with the pool", "Its mean confidence"]
    return markdown_table(["Top-1", *ours, "Logistic regression", "`LabelSpreading`", "Self-training"], body)


def _curve(found: pd.DataFrame, method: str) -> pd.Series:
    """The accuracy by the number of labels."""
    figures = found.loc["rounds", method].dropna()
    return figures[figures.index.str.isdigit()].rename(int).sort_index()


def _rounds(found: pd.DataFrame) -> str:
    curves = pd.DataFrame({title: _curve(found, method) for method, title in _CURVES.items()}).T
    body = [[title, *map(_percent, curve)] for title, curve in curves.iterrows()]
    return markdown_table(["Top-1 with this many labels", *(f"{size:,}" for size in curves)], body)


def _names(found: pd.DataFrame) -> str:
    def of(case: str, method: str, figure: str = "accuracy") -> str:
        return _percent(found[figure].get((case, method), float("nan")))

    body = []
    for source, title in _POOLS.items():
        for labels in LABELS_A_CLASS[source]:
            case = f"{source} {labels}"
            alone = of(case, "names") or of(case, "labels alone")
            peers = [of(case, "peers", name) for name in ("cosine", "linear")]
            if alone or of(case, "names, pool"):
                body.append([title, str(labels), *peers, alone, of(case, "names, pool")])
    header = ["Top-1", "Labels a class", "Nearest name", "Logistic regression", "Ours", "Ours, with the pool"]
    return markdown_table(header, body)


def _five_labels(found: pd.DataFrame) -> str:
    methods = {
        ("timed", "ours"): "Ours, with names and the pool, and no cached features",
        ("even 5", "pool"): "Ours, with the pool and no names",
        ("even 5", "codes, pool"): "Ours, with the pool and names such as `Q17`",
        ("timed", "setfit"): "SetFit, with names as further rows",
    }
    body = [
        [title, _percent(found["accuracy"][key]), f"{found['seconds'][key]:.0f}" if key[0] == "timed" else ""]
        for key, title in methods.items()
    ]
    return markdown_table(["CLINC150, five labels a class", "Top-1", "CPU s"], body)


def label_tables() -> dict[str, str]:
    labels, noise, few, names = map(_means, ("labels", "noise", "few-labels", "names"))
    return {
        "ordered": _ordered(labels),
        "noisy": _noisy(noise),
        "six-raters": _six_raters(noise),
        "clean-labels": _clean_labels(noise),
        "names": _names(names),
        "five-labels": _five_labels(names),
        "pools": _pools(few),
        "rounds": _rounds(few),
    }


def accuracy_against_labels() -> Figure:
    found = _means("few-labels")
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axis = figure.subplots()
    for (method, title), colour in zip(_CURVES.items(), ("#0072B2", "#E69F00", "#777777"), strict=True):
        axis.plot(100 * _curve(found, method), "o-", color=colour, label=title.replace("`", ""))
    sizes = _curve(found, "random").index
    axis.set(xscale="log", xlabel="Labelled rows, of 15,000", ylabel="Test accuracy (%)")
    axis.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axis.minorticks_off()
    axis.set_title("CLINC150: 150 intents", loc="left")
    axis.spines[["top", "right"]].set_visible(False)
    axis.grid(axis="y", alpha=0.3)
    axis.legend(frameon=False, loc="lower right")
    return figure
