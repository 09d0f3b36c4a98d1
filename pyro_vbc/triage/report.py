"""A work's report: people's share of the rows, the audited errors, and the new classes."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.report import page
from pyro_vbc.report.plots import BLUE, GREY, ORANGE, new_figure
from pyro_vbc.stats.audit import RISK
from pyro_vbc.store.folder import REPORT
from pyro_vbc.triage import progress
from pyro_vbc.triage.ledger import FAILED, PASSED, Ledger
from pyro_vbc.utils.files import write_whole
from pyro_vbc.utils.formatting import percent


def write_report(folder: Path, ledger: Ledger) -> Path:
    promise = (
        f"The chance that a release has over {percent(ledger.max_error)} of wrong answers "
        f"is at most {RISK:.0%}."
    )
    blocks = [page.text(progress.describe(progress.status(ledger)), promise)]
    if len(ledger.rows):
        blocks.append(page.figure(over_time(ledger), "Who answered each batch, and what each audit found."))
    chapters = {"": {"status": asdict(page.Section("Where the work stands", blocks))}}
    html = page.render(folder.resolve().name, chapters, _classes(ledger), alert="")
    write_whole(folder / REPORT, html.encode(errors="backslashreplace"))
    return folder / REPORT


def over_time(ledger: Ledger) -> Figure:
    figure, (work, errors) = new_figure(2)
    batches = ledger.rows["batch"].to_numpy() + 1
    shares = pd.crosstab(batches, progress.answers(ledger)["source"], normalize="index")
    below = np.zeros(len(shares))
    for source, name, colour in (
        ("person", "people", ORANGE),
        ("model", "model", BLUE),
        ("open", "open", GREY),
    ):
        if source in shares:
            work.bar(shares.index, shares[source], bottom=below, color=colour, label=name)
            below = below + shares[source].to_numpy()
    work.set(xlabel="batch", ylabel="share of the batch's rows", ylim=(0, 1))

    audits = progress.audits(ledger).dropna(subset="error")
    last_batches = batches[audits["end_id"].to_numpy(int) - 1]
    errors.axhline(ledger.max_error, color=GREY, linestyle=":", label="bound")
    for outcome, marker, colour in ((PASSED, "o", BLUE), (FAILED, "x", ORANGE), ("running", ".", GREY)):
        is_shown = (audits["outcome"].fillna("running") == outcome).to_numpy()
        if is_shown.any():
            points = (last_batches[is_shown], audits["error"][is_shown])
            errors.plot(*points, marker, color=colour, label=outcome, clip_on=False)
    top = 1.2 * audits["error"].to_numpy(float).max(initial=ledger.max_error)
    errors.set(xlabel="batch", ylabel="errors among the audited rows", ylim=(0, top))

    for axes in (work, errors):
        axes.set_xlim(0.3, batches.max() + 0.7)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, columnspacing=1)
    return figure


def _classes(ledger: Ledger) -> page.Section:
    """The classes that people brought in, latest first."""
    rows = ledger.rows
    first_batches = rows.groupby("label")["batch"].min()
    by_people = rows["label"].value_counts()
    by_model = rows["guess"][ledger.is_released & rows["label"].isna()].value_counts()
    new_codes = first_batches.index[first_batches.index >= ledger.settings["first_classes"]]
    body = [
        [
            as_text(ledger.classes[int(code)]),
            int(first_batches[code]) + 1,
            by_people[code],
            by_model.get(code, 0),
        ]
        for code in new_codes[::-1]
    ]
    if not body:
        return page.Section("New classes", [page.text("People have named no class that was not declared.")])
    advice = "A class with very few rows may be a slip of typing. Tell its rows again to mend it."
    header = ["class", "first in batch", "rows by people", "rows by the model"]
    return page.Section("New classes", [page.text(advice), page.table(header, body)])
