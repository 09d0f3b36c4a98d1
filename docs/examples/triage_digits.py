"""Answer four weeks of digits with `Triage`. This draws the README's picture.

The true labels play the people.

Usage: python docs/examples/triage_digits.py [PICTURE.png]
"""

import sys
import tempfile

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

from pyro_vbc import Triage, VBClassifier

X, truth = shuffle(*load_digits(return_X_y=True), random_state=0)
# Nobody writes a 9 before the third week.
week = np.where(truth == 9, 3 + np.arange(len(X)) % 2, 1 + np.arange(len(X)) % 4)
X, truth, week = (values[week.argsort(kind="stable")] for values in (X, truth, week))

with tempfile.TemporaryDirectory() as folder:
    work = Triage(folder, VBClassifier(classes=range(9)), max_error=0.05)
    for number in np.unique(week):
        work.add(X[week == number])
        while len(todo := work.ask(200)):
            work.tell(pd.Series(truth[todo.index], todo.index))  # people do this
    answers = work.answers()

by_model = answers["source"] == "model"
trained_once = VBClassifier(members=4).fit(X[week == 1], truth[week == 1])
is_accepted = trained_once.decide(X, max_error=0.05, check_batch=False)["accept"] & (week > 1)
weeks = pd.DataFrame(
    {
        "people": (~by_model).groupby(week).mean(),
        "errors": (answers["label"] != truth)[by_model].groupby(week[by_model]).mean(),
        "errors if trained once": pd.Series(trained_once.predict(X) != truth)[is_accepted]
        .groupby(week[is_accepted])
        .mean(),
    }
)
print(weeks.round(3))

if sys.argv[1:]:
    figure = Figure((8.6, 3.2), layout="constrained")
    work_axes, error_axes = figure.subplots(1, 2)
    work_axes.bar(weeks.index, weeks["people"], color="#d9730d")
    work_axes.set(title="Rows that people label", ylim=(0, 1))
    error_axes.axhline(0.05, color="#8a8f98", linestyle=":", label="the bound")
    error_axes.plot(weeks["errors if trained once"], "x-", color="#8a8f98", label="trained once")
    error_axes.plot(weeks["errors"], "o-", color="#1f6fb2", label="Triage")
    error_axes.set(title="Errors among the model's answers", xlim=(0.6, 4.4), ylim=(0, 0.12))
    error_axes.legend(frameon=False, loc="upper left")
    for axes in (work_axes, error_axes):
        axes.set_xticks(weeks.index, ["week 1", "week 2", "week 3\n9s arrive", "week 4"])
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[1], dpi=130, metadata={"Software": None})
