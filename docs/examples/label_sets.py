"""Predict several labels a row, and see how knowing one label changes the others."""

import pandas as pd
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

from pyro_vbc import VBClassifier

# A wine can be strong, dark, both or neither.
wines = load_wine(as_frame=True).data
labels = pd.DataFrame({"strong": wines["alcohol"] > 13, "dark": wines["color_intensity"] > 4.7})
inputs = wines[["malic_acid", "ash", "magnesium"]]
X, X_new, Y, _ = train_test_split(inputs, labels.astype(int), random_state=0)
clf = VBClassifier(members=4).fit(X, Y)

p_dark = pd.DataFrame(
    {
        "nothing known": clf.predict_proba(X_new)[:, 1],
        "if strong": clf.predict_proba(X_new, known={"strong": 1})[:, 1],
        "if not strong": clf.predict_proba(X_new, known={"strong": 0})[:, 1],
    }
)
print("The probability that a wine is dark:")
print(p_dark.head().round(2))
