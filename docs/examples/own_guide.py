"""Write a guide, swap it onto a trained encoder, and compare it with the default guide."""

import pyro.distributions as dist
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

from pyro_vbc import Guide, VBClassifier, check_part, compare


class HeavyTailed(Guide):
    """q(z|x) = Laplace(features, 0.5)."""

    def forward(self, features):
        return dist.Laplace(features, 0.5).to_event(1)


check_part(HeavyTailed)

X, X_test, y, y_test = train_test_split(*load_wine(return_X_y=True), random_state=0)
clf = VBClassifier(members=4).fit(X, y)
fits = {"lvvc": clf, "heavy-tailed": clf.swap(X, y, guide=HeavyTailed, epochs=20)}

# With 45 test rows, small differences are noise.
table = compare(fits, X_test, y_test)
print(table[["accuracy", "nll", "ece"]].round(3))
