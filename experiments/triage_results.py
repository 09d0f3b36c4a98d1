"""The tables of the studies of `Triage` and of its audit."""

import pandas as pd
from baselines.comparison import markdown_table
from runner import means, read_runs
from studies.audits import BATCHES, CASES

_JOBS = {
    ("clinc pile", "10000"): "CLINC150, a pile",
    ("clinc pile without names", "10000"): "The same, without the classes' names",
    ("clinc stream", "2000"): "CLINC150, batches of 2,000",
    ("clinc stream", "500"): "CLINC150, batches of 500",
    ("adult", "10000"): "`adult`",
    ("fashion", "10000"): "Fashion-MNIST",
    ("trashnet", "10000"): "TrashNet, 2,527 photos",
}


def _best_size(trained_once: pd.Series) -> tuple[float, float]:
    """People's rows and the errors, at the training size that leaves people the fewest rows."""
    best = str(trained_once.filter(like="people ").idxmin())
    return trained_once[best], trained_once[best.replace("people", "errors")]


def _work() -> str:
    found, body = means(read_runs("triage")), []
    for (job, batch_rows), title in _JOBS.items():
        ours = found.loc[job, batch_rows]
        people, errors = _best_size(found.loc[job.removesuffix(" without names"), "train once"])
        body.append(
            [
                title,
                *(f"{ours[name]:,.0f}" for name in ("people", "audited")),
                f"{100 * ours['errors']:.1f}",
                f"{people:,.0f}",
                f"{100 * errors:.1f}",
                f"{ours['people'] / people:.2f}",
            ]
        )
    columns = [
        "People label",
        "Of those, audited",
        "Errors, %",
        "Trained once: people",
        "Its errors, %",
        "Ratio",
    ]
    return markdown_table(["", *columns], body)


def _simulations() -> str:
    runs, body = {key.split("/")[0]: run for key, run in read_runs("audits").items()}, []
    for case in CASES:
        shares = (runs[case]["released"] / BATCHES, runs[case]["broken"] / BATCHES, runs[case]["people"])
        body.append([case.capitalize(), *(f"{100 * share:.1f}" for share in shares)])
    return markdown_table(["Percent", "Batches released", "Released over the bound", "Rows for people"], body)


def triage_tables() -> dict[str, str]:
    return {"triage": _work(), "audits": _simulations()}
