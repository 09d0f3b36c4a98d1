"""The tables of the study of batches, for results_page.py."""

import json

import pandas as pd
from baselines.comparison import markdown_table
from studies.batches import BATCH_SIZES, RESULTS

_BOUNDS = (0.05, 0.02)


def _runs(case: str) -> pd.DataFrame:
    """A row for each split, indexed by its table or task."""
    runs = {key: run for key, run in json.loads(RESULTS.read_text()).items() if key.startswith(f"{case}/")}
    return pd.DataFrame(list(runs.values()), [key.split("/")[1] for key in runs], dtype=float)


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _with_mean(runs: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    return [*((f"`{name}`", own) for name, own in runs.groupby(level=0)), ("All", runs)]


def _accepted(runs: pd.DataFrame, prefix: str) -> str:
    """The share that is accepted, and in brackets the number of splits whose errors exceed the bound."""
    over = int((runs[f"{prefix} within"] == 0).sum())
    return _percent(runs[f"{prefix} accepted"].mean()) + (f" ({over})" if over else "")


def _budget() -> str:
    runs = _runs("budget")
    body = [
        [
            name,
            *(
                cell
                for bound in _BOUNDS
                for cell in (_accepted(own, str(bound)), _percent(own[f"{bound} hindsight"].mean()))
            ),
        ]
        for name, own in _with_mean(runs)
    ]
    parts = [runs[f"{bound} accepted"].mean() / runs[f"{bound} hindsight"].mean() for bound in _BOUNDS]
    body.append(["Share of hindsight", _percent(parts[0]), "", _percent(parts[1]), ""])
    return markdown_table(["Table", "Accepted at 5%", "In hindsight", "Accepted at 2%", "In hindsight"], body)


def _shares() -> str:
    columns = {
        "Usual shares": "usual",
        "Rarest class tripled": "tripled checked",
        "The same, unchecked": "tripled alone",
        "Equal shares": "equal checked",
        "The same, unchecked ": "equal alone",
    }
    body = [
        [name, *(_accepted(own, prefix) for prefix in columns.values())]
        for name, own in _with_mean(_runs("shares"))
    ]
    return markdown_table(["Table", *map(str.strip, columns)], body)


def _new_kinds() -> str:
    columns = {f"{size:,} rows": f"{size} checked" for size in BATCH_SIZES} | {
        "1,000 rows, unchecked": "1000 alone"
    }
    runs = _runs("new")

    def shares(own: pd.DataFrame, prefix: str) -> str:
        return " / ".join(_percent(own[f"{prefix} {rows}"].mean()) for rows in ("unseen", "familiar"))

    body = [
        [name, *(shares(own, prefix) for prefix in columns.values()), _percent(own["1000 new_share"].mean())]
        for name, own in _with_mean(runs)
    ]
    body.append(
        [
            "Errors among the accepted",
            *(_percent(runs[f"{prefix} errors"].mean()) for prefix in columns.values()),
            "",
        ]
    )
    body.append(
        [
            "Batches over the bound",
            *(_percent(1 - runs[f"{prefix} within"].mean()) for prefix in columns.values()),
            "",
        ]
    )
    return markdown_table(["Left out", *columns, "`new_share` at 1,000"], body)


def _usual_batches() -> str:
    runs = _runs("shares")
    times = _runs("time").groupby(level=0).mean()
    body = [
        [
            "Batches in which a decision changes, %",
            *(_percent(runs[f"{size} changed"].mean()) for size in BATCH_SIZES),
        ],
        [
            "Time over that of `check_batch=False`",
            *(f"{times[str(size)].mean():.2f}" for size in BATCH_SIZES),
        ],
        ["The same on the worst table", *(f"{times[str(size)].max():.2f}" for size in BATCH_SIZES)],
    ]
    return markdown_table(["Rows, at most", *(f"{size:,}" for size in BATCH_SIZES)], body)


def _cancers() -> str:
    runs = _runs("cancers")
    mean = runs.mean()
    within = (runs["reviewed"] <= 0.25).sum()
    reviewed = f"{mean['reviewed']:.1%}, and at most a quarter in {within} of {len(runs)} seeds"
    body = [
        ["Rows for people at `max_error=0.02`", reviewed, ""],
        ["Cancers that are then accepted as healthy", f"{mean['missed']:.1%}", ""],
        [
            "Recall with `capacity=0.03`",
            f"{mean['capacity recall']:.1%}",
            f"{mean['catboost capacity recall']:.1%}",
        ],
        [
            "Recall among the 3% likeliest cancers",
            f"{mean['top recall']:.1%}",
            f"{mean['catboost top recall']:.1%}",
        ],
    ]
    return markdown_table(["", "pyro-vbc", "CatBoost"], body)


def batch_tables() -> dict[str, str]:
    return {
        "budget": _budget(),
        "cancers": _cancers(),
        "moved-shares": _shares(),
        "new-kinds": _new_kinds(),
        "usual-batches": _usual_batches(),
    }
