"""The tables of the benchmarks."""

import pandas as pd
from baselines.comparison import markdown_table
from benchmarks.features import FEATURES, WHOLE
from runner import read_runs


def _scaling() -> str:
    body = [
        [f"{int(size):,}", *("{seconds:,} s, {megabytes:,} MB".format(**one) for one in found.values())]
        for size, found in read_runs("scaling").items()
    ]
    return markdown_table(["Rows", "`train`", "`predict`"], body)


def _speed() -> dict[str, str]:
    found = read_runs("speed")

    def title(name: str) -> str:
        return f"**{name}**" if name.startswith("pyro-vbc") else name

    def networks(job: str) -> str:
        both = found[f"{job}-resnet"], found[f"{job}-mlp"]
        body = [
            [
                title(name),
                *(f"{one[name][what]:.{n}f}" for one in both for what, n in (("ratio", 2), ("megabytes", 0))),
            ]
            for name in both[0]
        ]
        return markdown_table(["", "ResNet-20", "MB", "MLP 784-256-64", "MB"], body)

    return {f"speed-{job}": networks(job) for job in ("train", "predict")}


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _timings() -> pd.DataFrame:
    """On the feature, the rows of a call and the table."""
    runs = read_runs("features").items()
    timings = pd.DataFrame({tuple(key.split("/")): found for key, found in runs}).T.sort_index()
    return timings.assign(ratio=timings["ms"] / timings["peer ms"])


def _features() -> str:
    timings, body = _timings(), []
    for feature in FEATURES:
        own = timings.loc[feature.jobs.__name__]
        medians = own.groupby(level=0).median().loc[list(map(str, feature.sizes))]
        rows, table = own["ratio"].idxmax()
        sizes = "" if feature.sizes == WHOLE else " / ".join(f"{size:,}" for size in feature.sizes)
        worst = f"{_figure(own['ratio'].max())} on `{table}`"
        if sizes:
            worst += ", small" if int(rows) == feature.sizes[0] else ", large"
        cells = (" / ".join(map(_figure, values)) for values in (medians["ms"], medians["ratio"]))
        body.append([feature.title, feature.peer, sizes, *cells, worst])
    peers = {"photos": "The backbone's plain pass", "texts": "sentence-transformers"}
    for case, one in read_runs("backbones").items():
        fast, slow, peer = (one[f"{name} seconds"] for name in ("bfloat16", "float32", "peer"))
        figures = [f"{one['rows']:,.0f}", _figure(1000 * fast), _figure(fast / peer)]
        body.append([f"`decide` on {case}", peers[case], *figures, f"{_figure(slow / peer)} in float32"])
    return markdown_table(["", "Peer", "Rows", "CPU ms", "Over the peer's", "Worst case"], body)


def _many_rows() -> str:
    ratios = _timings()["ratio"].xs("100000", level=1).unstack(0)[["predict_proba", "decide"]]
    body = [[f"`{table}`", *map(_figure, own)] for table, own in ratios.iterrows()]
    return markdown_table(["100,000 rows, over CatBoost's time", "`predict_proba`", "`decide`"], body)


def _backbones() -> str:
    shares = {"Accuracy": "accuracy", "Coverage": "coverage", "False alarms": "false alarms"}
    shares |= {"Accepted": "accepted", "Errors among those": "errors"}
    body = [
        [
            f"{one['rows']:,.0f} {case}, {precision}",
            f"{one[f'{precision} seconds']:.2f}",
            f"{one[f'{precision} seconds'] / one['peer seconds']:.2f}",
            *(f"{100 * one[f'{precision} {name}']:.2f}" for name in shares.values()),
        ]
        for case, one in read_runs("backbones").items()
        for precision in ("bfloat16", "float32")
    ]
    return markdown_table(["`decide` on", "CPU s", "Share of the peer's", *shares], body)


def speed_tables() -> dict[str, str]:
    tables = {"features": _features(), "many-rows": _many_rows(), "scaling": _scaling()}
    return tables | _speed() | {"backbones": _backbones()}
