"""The tables of the benchmarks."""

from baselines.comparison import markdown_table
from benchmarks.speed import ONE_ROW_CALLS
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

    one, many = found["one-row"], found["many-rows"]
    calls = [
        [
            title(name),
            f"{1000 * one[name]['seconds'] / ONE_ROW_CALLS:.2f}",
            f"{1000 * many[name]['seconds']:.0f}",
        ]
        for name in one
    ]
    return {
        **{f"speed-{job}": networks(job) for job in ("train", "predict")},
        "speed-calls": markdown_table(["", "One row, ms", "20,000 rows, ms"], calls),
    }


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
    return {**_speed(), "scaling": _scaling(), "backbones": _backbones()}
