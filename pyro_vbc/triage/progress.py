"""Where a work stands: each row's answer, and what the audits of its releases found."""

from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.triage.ledger import PASSED, Ledger
from pyro_vbc.triage.planning import labels_to_go
from pyro_vbc.utils.formatting import percent


def answers(ledger: Ledger) -> pd.DataFrame:
    rows = ledger.rows
    by_person, by_model = rows["label"].notna().to_numpy(), ledger.is_released
    codes = rows["label"].where(by_person, rows["guess"].where(by_model))
    columns = {
        "label": pd.Series(ledger.labels_of(codes), dtype=object),
        "source": np.select([by_person, by_model], ["person", "model"], "open"),
    }
    return pd.DataFrame(columns).rename_axis("id")


def audits(ledger: Ledger) -> pd.DataFrame:
    """For each attempt: its outcome, how many rows it audited and released, and its error rate."""
    rows = ledger.rows
    drawn = rows[(rows["bet"] > 0) & rows["label"].notna()]
    found = ledger.audits[["outcome", "end_id"]].assign(
        audited=drawn["audit"].value_counts(),
        error=(drawn["label"] != drawn["guess"]).groupby(drawn["audit"]).mean(),
        released=rows["audit"][ledger.is_released].value_counts(),
    )
    return found.fillna({"audited": 0, "released": 0})


def status(ledger: Ledger) -> dict[str, Any]:
    sources = answers(ledger)["source"].value_counts()
    releases = audits(ledger).loc[lambda found: found["outcome"] == PASSED]
    return {
        "rows": len(ledger.rows),
        "by_people": int(sources.get("person", 0)),
        "by_model": int(sources.get("model", 0)),
        "open": int(sources.get("open", 0)),
        "audited_error": float(np.average(releases["error"], weights=releases["released"]))
        if len(releases)
        else None,
        "labels_to_go": labels_to_go(ledger),
    }


def describe(status: dict[str, Any]) -> str:
    lines = [
        f"Of {status['rows']:,} rows, people have answered {status['by_people']:,} "
        f"and the model {status['by_model']:,}."
    ]
    if status["audited_error"] is not None:
        lines.append(f"The audits found {percent(status['audited_error'])} of the model's answers wrong.")
    if status["open"]:
        lines.append(
            f"Still open: {status['open']:,}. Labels to go: about {status['labels_to_go']:,} or fewer."
        )
    return " ".join(lines)
