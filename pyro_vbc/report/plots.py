"""Figures. None touches pyplot's global state, and users' names are never read as TeX."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter, SymmetricalLogLocator

from pyro_vbc.stats import calibration

BLUE = "#1f6fb2"
ORANGE = "#d9730d"
GREY = "#8a8f98"
Pairs = tuple[np.ndarray, np.ndarray]
"""The confidence of each prediction, and whether it was right."""


def new_figure(columns: int = 1, width: float = 4.6, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure((width * columns, height), layout="constrained")
    axes = list(figure.subplots(1, columns, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _short_labels(names: Sequence[str]) -> list[str]:
    """Cuts the middle out of long names, and escapes the dollar signs that would start TeX."""
    shortened = [name if len(name) <= 20 else f"{name[:9]}…{name[-10:]}" for name in names]
    return [name.replace("$", r"\$") for name in shortened]


def reliability(calibrated: Pairs, raw: Pairs) -> Figure:
    """Reliability diagrams before and after calibration, beside histograms of the confidence."""
    figure, (curve, counts) = new_figure(2)
    draw_reliability(curve, calibrated, raw)
    for pairs, colour in ((raw, ORANGE), (calibrated, BLUE)):
        counts.hist(pairs[0], calibration.BINS, range=(0, 1), histtype="step", log=True, color=colour)
    counts.set(xlabel="confidence", ylabel="predictions")
    return figure


def draw_reliability(axes: Axes, calibrated: Pairs, raw: Pairs) -> None:
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    for label, pairs, colour in (("raw", raw, ORANGE), ("calibrated", calibrated, BLUE)):
        table = calibration.reliability(*pairs)
        # The area of a dot shows how many rows stand behind it, so that a bin of two does not alarm.
        size = 6 + 150 * np.sqrt(table.rows / table.rows.max())
        has_enough_rows = table.rows >= 10
        axes.plot(
            table.confidence[has_enough_rows], table.accuracy[has_enough_rows], color=colour, linewidth=1
        )
        legend = f"{label}, ECE {calibration.ece(*pairs):.3f}"
        axes.scatter(table.confidence, table.accuracy, size, colour, alpha=0.65, linewidths=0, label=legend)
    axes.set(xlabel="confidence", ylabel="share right", xlim=(-0.03, 1.05), ylim=(-0.05, 1.06))
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=1)


def risk_and_entropy(
    confidence: np.ndarray, loss: np.ndarray, risk_name: str, parts: dict[str, np.ndarray]
) -> Figure:
    """The risk–coverage curve, beside a scatter plot of the two `parts` of each row's entropy."""
    figure, (curve, scatter) = new_figure(2)
    coverage, risks = calibration.risk_coverage(confidence, loss)
    curve.plot(coverage, risks, color=BLUE)
    curve.set(xlabel="share automated, most confident first", ylabel=risk_name, xlim=(0, 1))
    curve.set_ylim(-0.02 * max(risks.max(), 0.01), 1.1 * max(risks.max(), 0.01))
    curve.xaxis.set_major_formatter(PercentFormatter(1))
    curve.yaxis.set_major_formatter(PercentFormatter(1))
    (x_name, x), (y_name, y) = parts.items()
    shown = slice(None, None, len(loss) // 3000 + 1)
    x, y, loss = x[shown], y[shown], loss[shown]
    dots = scatter.scatter(x, y, 9, loss, cmap="coolwarm", vmin=0, vmax=1, alpha=0.7, linewidths=0)
    figure.colorbar(dots, ax=scatter).set_ticks([0, 1], labels=["right", "wrong"])
    scatter.set(xlabel=f"{x_name} (nats)", ylabel=f"{y_name} (nats)")
    return figure


def class_curves(classes: dict[str, dict[str, Any]], total: int) -> Figure:
    """ROC and precision–recall curves. `total` is the number of rows, from which chance levels follow."""
    figure, (roc, recall) = new_figure(2, width=5.2)
    roc.plot([0, 1], [0, 1], ":", color=GREY)
    lines = []
    for index, figures in enumerate(classes.values()):
        colour = colormaps["tab10"](index)
        lines += roc.plot(*figures["roc"].values(), color=colour, linewidth=1.3)
        recall.plot(*figures["precision_recall"].values(), color=colour, linewidth=1.3)
        recall.axhline(figures["rows"] / total, color=colour, linestyle=":", linewidth=0.8)
    roc.set(xlabel="false positive rate", ylabel="true positive rate")
    recall.set(xlabel="recall", ylabel="precision", ylim=(-0.03, 1.03))
    recall.legend(
        lines, _short_labels(list(classes)), frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)
    )
    return figure


def matrix(
    values: np.ndarray,
    names: Sequence[str],
    x_label: str,
    y_label: str,
    unit: str,
    shade: np.ndarray | None = None,
) -> Figure:
    """A square table of `values`. Its cells are coloured by `shade`, or else by their values."""
    side = max(4.6, 2.4 + 0.3 * len(names))
    figure, (axes,) = new_figure(width=side + 0.8, height=side)
    draw_matrix(axes, values, names, unit, shade)
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure


def draw_matrix(
    axes: Axes, values: np.ndarray, names: Sequence[str], unit: str, shade: np.ndarray | None = None
) -> None:
    shade = values if shade is None else shade
    image = axes.imshow(shade, cmap="Blues", vmin=0)
    axes.figure.colorbar(image, ax=axes, label=unit, shrink=0.7)
    labels = _short_labels(names)
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right"} if max(map(len, labels)) > 3 else {}
    axes.set_xticks(range(len(names)), labels, **slanted)
    axes.set_yticks(range(len(names)), labels)
    for (row, column), value in np.ndenumerate(values):
        if value > 0:
            dark = shade[row, column] > 0.6 * np.nanmax(shade)
            text = f"{value:.0f}" if value < 10_000 else f"{value / 1000:.0f}k"
            axes.text(column, row, text, ha="center", va="center", size=8, color="white" if dark else "black")


def embedding_map(points: np.ndarray, groups: np.ndarray, names: Sequence[str]) -> Figure:
    """`groups` are positions in `names`, or -1 for the rest."""
    figure, (axes,) = new_figure(width=6.4, height=4.6)
    draw_embeddings(axes, points, groups, names)
    return figure


def draw_embeddings(axes: Axes, points: np.ndarray, groups: np.ndarray, names: Sequence[str]) -> None:
    x, y = points.T
    dots = [
        axes.scatter(x[groups == i], y[groups == i], s=10, color=colormaps["tab10"](i), linewidths=0)
        for i in range(len(names))
    ]
    labels = _short_labels(names)
    if (groups < 0).any():
        dots.append(axes.scatter(x[groups < 0], y[groups < 0], s=6, color="#d0d3d8", linewidths=0, zorder=0))
        labels.append("others")
    axes.legend(dots, labels, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), markerscale=2)
    axes.set_axis_off()


def ranked_bars(names: Sequence[str], values: np.ndarray, unit: str) -> Figure:
    """A horizontal bar for each name, with the first on top."""
    figure, (axes,) = new_figure(width=5.6, height=0.9 + 0.26 * len(names))
    bars = axes.barh(range(len(names)), values, color=BLUE)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_yticks(range(len(names)), _short_labels(names))
    axes.set(xlabel=unit, ylim=(len(names) - 0.4, -0.6))
    axes.margins(x=0.1)
    return figure


def label_quality(frequency: np.ndarray, f1: np.ndarray) -> Figure:
    figure, (axes,) = new_figure(width=6.4)
    axes.scatter(frequency, f1, 14, BLUE, alpha=0.6, linewidths=0)
    scale = "log" if frequency.max() > 30 * frequency.min() else "linear"
    axes.set(xscale=scale, xlabel="test rows with the label", ylabel="F1", ylim=(-0.03, 1.03))
    return figure


def detection(familiar: dict[str, np.ndarray], unfamiliar: dict[str, np.ndarray], threshold: float) -> Figure:
    """The default score's histograms, and the confidence and entropy curves of the paper's Figure 3."""
    figure, (scores, confidence, entropy) = new_figure(3, width=3.4, height=3.2)
    draw_ood_scores(scores, familiar["default"], unfamiliar["default"], threshold)
    draw_ood_curves(confidence, familiar, unfamiliar, "confidence")
    draw_ood_curves(entropy, familiar, unfamiliar, "entropy")
    return figure


def draw_ood_scores(axes: Axes, familiar: np.ndarray, unfamiliar: np.ndarray, threshold: float) -> None:
    # The score can be negative, and has a long upper tail.
    spread = np.arcsinh(np.concatenate([familiar, unfamiliar]).clip(-1e9, 1e9))
    edges = np.sinh(np.linspace(spread.min() - 0.01, spread.max() + 0.01, 40))
    for label, score, colour in (("familiar", familiar, BLUE), ("unfamiliar", unfamiliar, ORANGE)):
        weights = np.full(len(score), 1 / len(score))
        axes.hist(
            score.clip(-1e9, 1e9), edges.tolist(), weights=weights, color=colour, alpha=0.6, label=label
        )
    if np.isfinite(threshold):
        axes.axvline(threshold, color="black", linestyle=":", label="flag")
    axes.set(xscale="asinh", xlabel="OOD score", ylabel="share of rows")
    axes.set_xlim(edges[0], max(edges[-1], 1.1 * threshold if np.isfinite(threshold) else 0))
    ticks = SymmetricalLogLocator(linthresh=1, base=10)
    ticks.set_params(numticks=5)
    axes.xaxis.set_major_locator(ticks)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend(frameon=False)


def draw_ood_curves(
    axes: Axes, familiar: dict[str, np.ndarray], unfamiliar: dict[str, np.ndarray], score: str
) -> None:
    """`score` is "confidence" or "entropy"."""
    for label, rows, colour in (("familiar", familiar, BLUE), ("unfamiliar", unfamiliar, ORANGE)):
        shares = np.linspace(0, 1, len(rows[score]))
        if score == "confidence":
            axes.plot(np.sort(1 - rows[score]), shares[::-1], color=colour, label=label)
        else:
            axes.plot(np.sort(rows[score]), shares, color=colour, label=label)
    if score == "confidence":
        axes.set(xlabel="confidence τ", ylabel="share above τ")
    else:
        axes.set(xlabel="entropy H (nats)", ylabel="share below H")


def shift_boxes(by_level: dict[str, np.ndarray]) -> Figure:
    """Box plots as in the paper's Figure 2. Each value is [corruptions, levels], and gets a box per level."""
    figure, axes = new_figure(len(by_level))
    for panel, (name, values) in zip(axes, by_level.items(), strict=True):
        panel.boxplot(values, medianprops={"color": ORANGE})
        panel.set(xlabel="corruption level", ylabel=name, ylim=(0, None))
    return figure


def training_curves(history: list[dict[str, float]], kept_epoch: int) -> Figure:
    titles = {"loss": "training loss", "val_nll": "validation NLL", "val_accuracy": "validation accuracy"}
    names = [name for name in titles if name in history[0]]
    figure, axes = new_figure(len(names), width=3.4, height=2.9)
    for panel, name in zip(axes, names, strict=True):
        panel.plot([row["epoch"] for row in history], [row[name] for row in history], ".-", color=BLUE)
        panel.axvline(kept_epoch, color=GREY, linestyle=":")
        panel.set(xlabel="epoch", ylabel=titles[name])
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    return figure
