"""Show what `decide` does with a batch that holds a new class. This draws a picture of the manual.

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

X, X_new, y, y_new = train_test_split(*load_digits(return_X_y=True), test_size=0.4, random_state=0)
clf = VBClassifier().fit(X[y != 9], y[y != 9])  # it never sees a 9

is_nine = y_new == 9
# The changed batches would each warn that they have drifted.
with warnings.catch_warnings(action="ignore", category=DataWarning):
    usual = clf.decide(X_new[~is_nine], max_error=0.02)
    mixed = clf.decide(X_new, max_error=0.02)
    one_by_one = clf.decide(X_new, max_error=0.02, check_batch=False)
    too_large = clf.decide(X_new[~is_nine] * 16, max_error=0.02)

cases = {
    "A batch of known digits": (usual, y_new[~is_nine]),
    "A batch with a new class:\nits known digits": (mixed[~is_nine], y_new[~is_nine]),
    "its new class": (mixed[is_nine], 9),
    "its new class, if each\nrow were judged alone": (one_by_one[is_nine], 9),
    "Pixels 16 times too large": (too_large, y_new[~is_nine]),
}
outcomes = {}
for name, (answers, truth) in cases.items():
    right = answers.label == truth
    outcomes[name] = {
        "Automated, right": (answers.accept & right).sum(),
        "Automated, wrong": (answers.accept & ~right).sum(),
        "Sent to a person": (~answers.accept).sum(),
    }
counts = pd.DataFrame(outcomes).T
print(counts)

figure = Figure(figsize=(9, 3.5), layout="constrained")
axes = figure.subplots()
shares = counts.div(counts.sum(axis=1), axis=0)
shares.plot.barh(ax=axes, stacked=True, width=0.7, color=["#3b82c4", "#e8590c", "#dddddd"], legend=False)
summaries = [f"{row[:2].sum()} of {row.sum()} automated, {row[1]} wrong" for row in np.array(counts)]
axes.bar_label(axes.containers[-1], summaries, padding=6)
axes.invert_yaxis()
axes.set(xticks=[], xlim=(0, 1), frame_on=False)
axes.tick_params(length=0)
figure.suptitle("What decide(X, max_error=0.02) does, after training on the digits 0 to 8")
figure.legend(loc="outside lower center", ncols=3, frameon=False)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "decisions.png", dpi=130)
