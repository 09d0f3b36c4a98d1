"""The tables of the studies of many classes, of a guide that sees the labels, and of the OOD weights."""

import pandas as pd
from baselines.comparison import markdown_table
from runner import means, read_runs

from pyro_vbc.predictor.posthoc.ood import PARTS


def _many_classes() -> str:
    runs = pd.DataFrame(read_runs("many-classes")).T * [100, 1]
    body = [
        [
            f"`{method}`",
            f"{own.accuracy.mean():.2f} ± {own.accuracy.std():.2f}",
            f"{own.nll.mean():.3f} ± {own.nll.std():.3f}",
        ]
        for method, own in runs.groupby(lambda key: key.split("/")[1])
    ]
    return markdown_table(["Method", "Top-1", "NLL"], body)


def _label_guide() -> str:
    body = [
        [
            case.capitalize(),
            guide.replace("|", r"\|"),
            f"{100 * one.p_at_1:.1f}",
            f"{100 * one.micro_f1:.1f}",
            f"{one.joint_nll:.2f}",
        ]
        for (case, guide), one in means(read_runs("label-guide")).iterrows()
    ]
    return markdown_table(["", "Guide in training", "P@1", "micro-F1", "Joint NLL"], body)


def _ood_weights() -> str:
    scores = {"Usual weights": "usual", "Best weights": "chosen", "Entropy": "by entropy"}
    body = [
        [
            f"`{kind}`",
            *(f"{one[f'near, {name}']:.3f} / {one[f'far, {name}']:.3f}" for name in scores.values()),
            ", ".join(f"{one[part]:.2g}" for part in PARTS),
            f"{one['tail']:g}",
        ]
        for kind, one in read_runs("ood-weights").items()
    ]
    return markdown_table(["Kind", *scores, "Those weights", "Distances count below this p-value"], body)


def latent_tables() -> dict[str, str]:
    return {"many-classes": _many_classes(), "label-guide": _label_guide(), "ood-weights": _ood_weights()}
