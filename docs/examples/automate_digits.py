"""Show what `decide` does with clean and with damaged digits. This draws the README's picture.

Usage: python docs/examples/automate_digits.py [PICTURE.png]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from pyro_vbc import DataWarning, VBClassifier

X, X_new, y, y_new = train_test_split(*load_digits(return_X_y=True), random_state=0)
clf = VBClassifier().fit(X, y)

batches = {
    "New digits": X_new,
    "Blank images": np.zeros_like(X_new),
    "Pixels 16 times too large": X_new * 16,
    "Upside down": X_new.reshape(-1, 8, 8)[:, ::-1].reshape(-1, 64),
}
outcomes = {}
for name, batch in batches.items():
    # The damaged batches would each warn that they have drifted.
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        answers = clf.decide(batch, max_error=0.02)
    right = answers.label == y_new
    outcomes[name] = {
        "Automated, right": (answers.accept & right).sum(),
        "Automated, wrong": (answers.accept & ~right).sum(),
        "Sent to a person": (~answers.accept).sum(),
    }
counts = pd.DataFrame(outcomes).T
print(counts)

figure = Figure(figsize=(9, 2.7), layout="constrained")
axes = figure.subplots()
counts.plot.barh(ax=axes, stacked=True, width=0.7, color=["#3b82c4", "#e8590c", "#dddddd"], legend=False)
summaries = [f"{right + wrong} automated, {wrong} wrong" for right, wrong, _ in counts.to_numpy()]
axes.bar_label(axes.containers[-1], summaries, padding=6)
axes.invert_yaxis()
axes.set(xticks=[], xlim=(0, len(X_new)), frame_on=False)
axes.tick_params(length=0)
figure.suptitle(f"What decide(X, max_error=0.02) does with {len(X_new)} held-out digits")
figure.legend(loc="outside lower center", ncols=3, frameon=False)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "decisions.png", dpi=130)
