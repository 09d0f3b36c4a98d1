"""The figures of "Variational Bayes Classifier", from what `compare` returns."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from baselines.comparison import CURVE_SHARES

Found = dict[str, dict[str, Any]]


def accuracy_curves(found: Found) -> Figure:
    """The paper's appendix F, on the validation rows."""
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for method, figures in found.items():
        accuracies = np.array(figures["plots"]["by_epoch"], float)
        axes.plot(np.arange(len(accuracies)) + 1, accuracies, ".-", markersize=3, label=method)
    axes.set(xlabel="epoch", ylabel="validation accuracy")
    axes.legend(frameon=False)
    return figure


def figure2(found: Found) -> Figure:
    """Each box holds the kinds of corruption. The clean test rows come first, as one line."""
    figure = Figure((11, 6), layout="constrained")
    for axes, name in zip(figure.subplots(2), ("ece", "accuracy"), strict=True):
        for i, (method, figures) in enumerate(found.items()):
            values = np.array([kind[name] for kind in figures["shift"]["corruptions"].values()])
            values = np.insert(values, 0, figures["test"][name], axis=1)
            places, width = np.arange(6) + 0.8 * ((i + 0.5) / len(found) - 0.5), 0.7 / len(found)
            style = {"facecolor": colormaps["tab10"](i)}
            axes.boxplot(
                values,
                positions=places,
                widths=width,
                patch_artist=True,
                boxprops=style,
                medianprops={"color": "black"},
                label=method,
            )
        axes.set_xticks(range(6), ["clean", *"12345"])
        axes.set(xlabel="corruption level", ylabel="ECE" if name == "ece" else name)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=len(found),
        frameon=False,
    )
    return figure


def figure3(found: Found, unfamiliar: str | None = None) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    confidence, entropy = figure.subplots(1, 2)
    for method, figures in found.items():
        each = figures["plots"]["curves"]
        curves = each[unfamiliar or next(iter(each))]
        confidence.plot(1 - np.array(curves["confidence"]), CURVE_SHARES, label=method)
        entropy.plot(curves["entropy"], CURVE_SHARES)
    confidence.set(xlabel="confidence τ", ylabel="share of unfamiliar rows above τ")
    entropy.set(xlabel="entropy H (nats)", ylabel="share of unfamiliar rows below H")
    figure.legend(loc="outside upper center", ncols=len(found), frameon=False)
    return figure


def figure4(found: Found) -> Figure:
    figure = Figure((2.7 * len(found) + 1, 3), layout="constrained")
    for axes, (method, figures) in zip(
        figure.subplots(1, len(found), squeeze=False)[0], found.items(), strict=True
    ):
        image, names = (
            axes.imshow(np.array(figures["plots"]["angles"], float), vmin=0, vmax=120),
            figures["plots"]["classes"],
        )
        axes.set(
            title=method,
            xticks=range(len(names)),
            xticklabels=names,
            yticks=range(len(names)),
            yticklabels=names,
        )
    figure.colorbar(image, ax=figure.axes, label="mean angle (degrees)", shrink=0.8)
    return figure
