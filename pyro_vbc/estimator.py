"""The scikit-learn estimator."""

import copy
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.utils.data import Dataset
from tqdm import tqdm

from pyro_vbc.calibration.fresh_rows import fresh_rows
from pyro_vbc.calibration.recalibrate import recalibrate
from pyro_vbc.data.examples import Examples, Inputs, Table, tensors_to_numpy
from pyro_vbc.data.examples import count as count_rows
from pyro_vbc.data.readers.memory import as_examples, as_inputs, as_labels
from pyro_vbc.data.readers.metadata import from_arguments
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import listing, warn
from pyro_vbc.evaluation import draws, measure
from pyro_vbc.evaluation.drift import drift
from pyro_vbc.evaluation.explanation import explanation
from pyro_vbc.features.unlabelled import featurizer_for
from pyro_vbc.fit import defaults, swap
from pyro_vbc.fit.fit import Monitor, fit
from pyro_vbc.fit.kept_encoder import FeatureCache
from pyro_vbc.fit.prepare import with_label_order
from pyro_vbc.labelling.discover import discover
from pyro_vbc.labelling.suggest import suggest
from pyro_vbc.labelling.training_labels import inferred_labels, label_quality, rater_confusion
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins.custom import config_from
from pyro_vbc.predictor.batch import decide_all
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.terms import Terms
from pyro_vbc.settings.config import PARTS, Config, Options
from pyro_vbc.settings.descriptions import options_as_numpydoc
from pyro_vbc.settings.validation import RandomState, checked_callbacks, checked_num_samples, seed_from
from pyro_vbc.store import folder
from pyro_vbc.utils.devices import in_float32

if TYPE_CHECKING:
    from pyro_vbc.report.notebook import Report


@dataclass(eq=False, repr=False)
class VBClassifier(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator, Options
):
    """The Variational Bayes Classifier: calibrated probabilities and an OOD score from one forward pass.

    An encoder and a guide q(z|x) map each input to a distribution over a latent vector z. A prior p(z|y)
    gives each class its own region of that space. The probabilities are averaged over draws of z, and the
    out-of-distribution (OOD) score says how unlike the training rows an input is.

    It classifies tables, texts and images, with one class a row or with a set of labels (multi-label).
    A setting that is None or 'auto' is chosen from the data, unless its description says otherwise.

    Parameters
    ----------
    guide : str, path, or Guide class or instance, default='lvvc'
        The approximate posterior q(z|x): 'lvvc', 'fvvc', 'distance', 'lowrank', or your own `Guide`,
        which may be given as a .py file.
    prior : str, path, or Prior class or instance, default='orthogonal'
        The class-conditional prior p(z|y): 'orthogonal', 'jl', 'free', 'simplex', 'mixture', 'described',
        or your own `Prior`, which may be given as a .py file.
    encoder : str or torch.nn.Module, default='auto'
        The network from inputs to features: 'auto', 'tabular', 'text', 'mlp', 'cnn', 'fast-cnn',
        'fast-cnn-wide', 'resnet20', 'resnet56', 'resnet110', 'resnet34', a pretrained 'timm:NAME' or
        'hf:NAME', or your own module. Your module is copied, and never changed.
    classes : list, dict or None, default=None
        All classes, with or without rows. A dict gives each class a description, or an attribute vector.
        For text and photos, the names and descriptions teach the model, so `fit` then needs no labels.
    likelihood : str, path, or Likelihood class or instance, default='categorical'
        p(y|x,z), for one class a row: 'categorical', 'ordinal' for ordered classes, 'noisy' for labels
        that may be wrong, or your own `Likelihood`, which may be given as a .py file.
    order : list, default=()
        The classes from lowest to highest. 'ordinal' needs it unless the classes are numbers, or y is an
        ordered Categorical or Enum. With an order, prediction sets are intervals.
    objective : {'elbo', 'paper'} or a Pyro ELBO instance, default='elbo'
        The training objective. 'elbo' is Pyro's `Trace_ELBO`. 'paper' is the log of the mean probability,
        with the analytic KL. An instance, such as `RenyiELBO`, keeps its own number of particles.
    {options}
    partition : {'learnt', 'random'} or list of lists, default='learnt'
        Multi-label: how the labels are divided among the layers of the chain. A list names the labels
        of each layer.
    class_weight : 'balanced', dict or None, default=None
        The weight of each class, as a dict from class to weight. 'balanced' uses the inverse of each
        class's frequency, and None weights all classes alike. The probabilities are calibrated for the
        weighted classes.
    numeric : list of str or int, default=()
        Names or positions of the columns to read as numbers, whatever they look like.
    categorical : list of str or int, default=()
        Names or positions of the columns to read as categories, whatever they look like.
    text : list of str or int, default=()
        Names or positions of the columns to read as free text.
    subgroups : list of str or int, default=()
        Names or positions of columns, such as sex. The sets' coverage and the error bound then hold within
        each combination of their values, and not only over all rows.
    random_state : int, NumPy generator or None, default=0
        Seeds the split, the initial weights and the noise. None takes a new seed for each fit.
    verbose : bool, default=False
        Show how the data was read, and a progress bar.
    callbacks : list of callables, default=()
        Functions to call after every epoch, with that epoch's entry of `history_`. The epochs on
        unlabelled rows are not in `history_`, and their entries have the further key 'pool_round'.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The classes or labels, in the order of the columns of `predict_proba`.
    temperature_ : float
        The fitted temperature, by which the logits are divided.
    ood_threshold_ : float
        A row whose `ood_score` is above this is flagged as unfamiliar.
    history_ : list of dict
        An entry for each epoch, with the keys 'epoch' and 'loss'. Validation rows add 'val_nll' and,
        with one class a row, 'val_accuracy'.
    label_quality_ : ndarray of shape (n_samples,)
        For each row given to `fit`, the probability of its label under a network that did not train on
        that row, or NaN if there is none. The lowest values point to wrong labels.
    inferred_labels_ : ndarray of shape (n_samples,)
        For each row given to `fit`, its likeliest true class. Only for a likelihood with label noise.
    rater_confusion_ : dict
        For each rater, a DataFrame of p(answer | true class), with a row for each true class. Without
        `raters`, its one key is 'all'. Only for a likelihood with label noise.
    module_ : torch.nn.Module
        The trained network, with its Pyro `model` and `guide`.
    n_features_in_ : int
        The number of columns. Only for tables.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of the columns. Only for tables whose columns have names.
    layers_ : list of ndarray
        The labels in each layer of the chain. Only for label sets.

    See Also
    --------
    compare : Measure several fitted classifiers on the same rows.

    Examples
    --------
    The examples train very briefly, so that they run fast. For real work, keep the defaults.

    >>> from sklearn.datasets import load_iris
    >>> from pyro_vbc import VBClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
    >>> clf.classes_
    array([0, 1, 2])
    >>> clf.predict_proba(X).shape
    (150, 3)
    """

    guide: Any = "lvvc"
    prior: Any = "orthogonal"
    encoder: Any = "auto"
    _: KW_ONLY
    classes: Any = None
    likelihood: Any = "categorical"
    order: Any = ()
    objective: Any = "elbo"
    partition: Any = "learnt"
    class_weight: dict[Any, float] | str | None = None
    numeric: Any = ()
    categorical: Any = ()
    text: Any = ()
    subgroups: Any = ()
    random_state: RandomState = 0
    verbose: bool = False
    callbacks: Any = ()

    @in_float32()
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        raters: Any = None,
        train_only: Any = None,
    ) -> Self:
        """Train the classifier and calibrate it.

        The rows for validation and for conformal prediction are taken from X.

        Parameters
        ----------
        X : table, array, texts or images
            A DataFrame, an array, a sparse matrix, a list of texts, images (an array or a list of files),
            or a torch Dataset. A table may hold numbers, categories, dates, free text and empty cells.
        y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
            The class of each row. A row with None or NaN is unlabelled, and is learnt from too.
            A 2-D array of 0 and 1 is multi-label, with NaN for an unknown label.
            A Dataset of (input, label) pairs needs no y. With `classes` and no y, every row is unlabelled.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts in training.
        groups : array-like of shape (n_samples,), default=None
            The group of each row, such as its patient. A group's rows stay together in every split.
        raters : array-like of shape (n_samples,), default=None
            Who gave each row's label. Rows with the same inputs are then several answers for one item.
        train_only : array-like of bool, shape (n_samples,), default=None
            Marks the rows that were chosen and not drawn at random, as `suggest` does. They are never used to
            validate or to calibrate. By default, X's column 'train_only' if it has one.

        Returns
        -------
        VBClassifier
            This classifier, fitted.

        Examples
        --------
        A table with named classes:

        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> iris = load_iris(as_frame=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(iris.data, iris.target_names[iris.target])
        >>> clf.classes_.tolist()
        ['setosa', 'versicolor', 'virginica']
        """
        config = self._config()
        examples = as_examples(X, y, may_lack_labels=bool(config.classes))
        metadata = from_arguments(len(examples), sample_weight, groups, raters, train_only)
        log = partial(tqdm.write, file=sys.stderr) if self.verbose else None
        monitor = Monitor(log, checked_callbacks(self.callbacks))
        predictor = fit(replace(examples, metadata=metadata), config, monitor)
        _warn_of_unused_columns(predictor)
        return self._adopt(predictor)

    @in_float32()
    def swap(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        raters: Any = None,
        train_only: Any = None,
        **changes: Any,
    ) -> Self:
        """Fit another guide, prior or objective on this classifier's trained encoder.

        The encoder's features are computed at the first swap and kept, so later swaps are faster.

        The rows of the first fit keep their folds and their weights. Rows may be added after them, and empty
        labels may be filled in. If those have new classes, the result knows these classes too.

        Parameters
        ----------
        X : table, array, texts or images
            The rows that `fit` was given, and then any new ones.
        y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
            Their labels.
        groups : array-like of shape (n_samples,), default=None
            As in `fit`. After a fit with groups, it is needed if any row has been added.
        raters : array-like of shape (n_samples,), default=None
            As in `fit`. It is needed after a fit with raters.
        train_only : array-like of bool, shape (n_samples,), default=None
            As in `fit`. It counts only for the added rows.
        **changes
            New values for settings that bear on neither the encoder nor the split: `guide`, `prior`,
            `likelihood`, `order`, `kl_weight`, `prior_scale`, `learn_scale`, `objective`, `num_particles`,
            `num_draws`, `epochs`, `batch_size`, `learning_rate`, `weight_decay`, `calibrate`,
            `false_alarm_rate`, `threshold` and `callbacks`.

        Returns
        -------
        VBClassifier
            A new fitted classifier. This one is unchanged.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> swapped = clf.swap(X, y, guide="distance", epochs=2)
        >>> clf.guide, swapped.guide
        ('lvvc', 'distance')
        """
        check_is_fitted(self)
        swap.check_changes(changes)
        # Start from the settings of the fit, and ignore any that were set since.
        swapped = type(self)(**self._fitted_with | changes)
        examples = self._examples(X, y)
        metadata = from_arguments(len(examples), None, groups, raters, train_only)
        predictor = swap.swap(
            self._predictor,
            replace(examples, metadata=metadata),
            with_label_order(swapped._config(), examples),
            set(changes),
            self._features,
            folder.split_of,
            Monitor(callbacks=checked_callbacks(swapped.callbacks)),
        )
        swapped._adopt(predictor)
        swapped._features = self._features
        # This swap's training recipe must not carry over to a later swap.
        swapped._fitted_with |= {name: self._fitted_with[name] for name in defaults.RECIPE}
        return swapped

    @in_float32()
    def recalibrate(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Calibrate the trained weights again, on new labelled rows.

        This renews the temperature, the base rates, the label thresholds, the prediction sets, the OOD
        flag, the error bound and the reference for drift. To change the flag's rate or the subgroups, first
        call `set_params(false_alarm_rate=..., subgroups=...)`.

        Parameters
        ----------
        X : table, array, texts or images
            A random sample of recent rows. Rows that the classifier was trained on are left out, and so
            are rows that a column 'train_only' marks.
        y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
            The labels of those rows. A Dataset of (input, label) pairs needs no y.
        groups : array-like of shape (n_samples,), default=None
            The group of each row. Pass it if the training rows had groups.

        Returns
        -------
        VBClassifier
            A new fitted classifier with the same weights. This one is unchanged.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X[::2], y[::2])
        >>> recalibrated = clf.recalibrate(X[1::2], y[1::2])
        >>> recalibrated is clf
        False
        """
        check_is_fitted(self)
        examples = self._examples(X, y)
        examples = replace(examples, metadata=from_arguments(len(examples), groups=groups))
        # Of the settings that may have been changed since the fit, only these need no training.
        settings = self._fitted_with | {
            "false_alarm_rate": self.false_alarm_rate,
            "subgroups": self.subgroups,
        }
        subgroups = () if self.subgroups is None else self.subgroups
        predictor = recalibrate(self._predictor, examples, self.false_alarm_rate, subgroups)
        return type(self)(**settings)._adopt(predictor)

    @in_float32()
    def predict(self, X: Any, known: Any = None) -> np.ndarray:
        """Predict each row's class, or its set of labels.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        known : dict or array-like of shape (n_samples, n_classes), default=None
            Multi-label only: the labels that are already known, as in `predict_proba`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            The likeliest class. For label sets, 0 or 1 for each label, by the learnt thresholds.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> clf.predict(X[:5]).shape
        (5,)
        """
        rows = self._rows(X)
        decisions = self._predictor.decisions(rows, self._known(known, rows))
        return self._predictor.task.decode(decisions)

    @in_float32()
    def predict_proba(self, X: Any, known: Any = None) -> np.ndarray:
        """Predict calibrated probabilities.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        known : dict or array-like of shape (n_samples, n_classes), default=None
            Multi-label only: the labels that are already known. A dict from label to 0 or 1 holds for all
            rows. An array has NaN where a label is not known. The other labels' probabilities are then
            conditional on the known labels.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`. With one class a row, each row sums to 1.

        Examples
        --------
        Four labels a row, of which label 0 is known to be present:

        >>> from sklearn.datasets import make_multilabel_classification
        >>> from pyro_vbc import VBClassifier
        >>> X, Y = make_multilabel_classification(n_classes=4, random_state=0)
        >>> clf = VBClassifier(epochs=2, members=2).fit(X, Y)
        >>> probabilities = clf.predict_proba(X[:2], known={0: 1})
        >>> probabilities.shape
        (2, 4)
        >>> probabilities[:, 0].round(3).tolist()
        [1.0, 1.0]
        """
        rows = self._rows(X)
        return self._predictor.probs(rows, self._known(known, rows))

    def predict_log_proba(self, X: Any, known: Any = None) -> np.ndarray:
        """Predict the natural logarithm of the calibrated probabilities.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        known : dict or array-like of shape (n_samples, n_classes), default=None
            Multi-label only: the labels that are already known, as in `predict_proba`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`. A probability that has rounded to 0 gives about -87.
        """
        return np.log(self.predict_proba(X, known).clip(np.finfo(np.float32).tiny))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Measure the accuracy on labelled rows.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            The true labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts in the mean.

        Returns
        -------
        float
            The share of rows that are predicted correctly. A label set is correct only if all of its
            known labels are.
        """
        check_is_fitted(self)
        sample_weight = tensors_to_numpy(sample_weight)
        if self._predictor.task.is_multiclass:
            truth, guesses = self._as_classes(as_labels(y)[0]), self.predict(X)
            if self.classes_.dtype.kind == "f":  # scikit-learn takes half stars for measurements
                truth, guesses = (labels.astype(float).astype(str) for labels in (truth, guesses))
            return float(accuracy_score(truth, guesses, sample_weight=sample_weight))
        truth = self._labels(X, y).numpy()
        is_correct = ((truth == self.predict(X)) | np.isnan(truth)).all(1)
        return float(np.average(is_correct, weights=sample_weight))

    def log_prob(self, X: Any, y: Any) -> np.ndarray:
        """Compute log p(y|x), the log-likelihood of each row's label.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            The labels to score. In a label set, NaN marks an unknown label.

        Returns
        -------
        ndarray of shape (n_samples,)
            For a label set, the log of the joint probability, with the unknown labels summed out.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> clf.log_prob(X[:5], y[:5]).shape
        (5,)
        """
        check_is_fitted(self)
        return self._output(X, lambda batch: batch.log_likelihood, y=self._labels(X, y))

    def transform(self, X: Any) -> np.ndarray:
        """Embed each row in the latent space, as the mean of q(z|x).

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.

        Returns
        -------
        ndarray of shape (n_samples, latent_dim)
            The mean embeddings.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2, latent_dim=8).fit(X, y)
        >>> clf.transform(X).shape
        (150, 8)
        """
        return self._output(X, lambda batch: batch.embedding)

    @in_float32()
    def sample(self, X: Any, num_samples: int = 128, random_state: RandomState = None) -> draws.Draws:
        """Draw from the posterior predictive distribution, through Pyro's `Predictive`.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        num_samples : int, default=128
            The number of draws for each row.
        random_state : int, NumPy generator or None, default=None
            Seeds the draws. With None, each call differs.

        Returns
        -------
        Draws
            The embeddings `z`, the probabilities `probs` and the labels `y` of each draw. Their first
            axis is the draw, and their second axis is the row.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> draws = clf.sample(X[:5], num_samples=20, random_state=0)
        >>> draws.probs.shape, draws.y.shape
        ((20, 5, 3), (20, 5))
        """
        rows = self._rows(X)
        return draws.sample(self._predictor, rows, checked_num_samples(num_samples), seed_from(random_state))

    def ood_score(self, X: Any) -> np.ndarray:
        """Score how unlike the training rows each row is.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.

        Returns
        -------
        ndarray of shape (n_samples,)
            The out-of-distribution score, which is higher for less familiar rows. A score above
            `ood_threshold_` is flagged. That happens to about `false_alarm_rate` of familiar rows.

        Examples
        --------
        Flowers a hundred times too large are flagged:

        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> (clf.ood_score(100 * X[:3]) > clf.ood_threshold_).tolist()
        [True, True, True]
        """
        return self._output(X, lambda batch: batch.ood_score)

    @in_float32()
    def predict_set(self, X: Any, coverage: float = 0.9, per_class: bool = True) -> np.ndarray:
        """Predict conformal sets of classes.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        coverage : float, default=0.9
            Target probability that a set holds the true class.
        per_class : bool, default=True
            Hold the coverage within each class (Mondrian), and not only on average over all rows.

        Returns
        -------
        ndarray of bool, shape (n_samples, n_classes)
            Whether each class is in each row's set. Columns follow `classes_`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> sets = clf.predict_set(X[:5], coverage=0.8)
        >>> sets.shape, sets.dtype
        ((5, 3), dtype('bool'))
        """
        rows = self._rows(X)
        predictor = self._predictor
        subgroups = predictor.schema.subgroups_of(rows)
        return predictor.sets(predictor.probs(rows), subgroups, predictor.floors(coverage, per_class))

    @in_float32()
    def decide(
        self,
        X: Any,
        max_error: float = 0.02,
        coverage: float = 0.9,
        costs: Any = None,
        capacity: float | None = None,
        check_batch: bool = True,
    ) -> pd.DataFrame:
        """Answer each row, and say whether the answer can be used without a person looking at it.

        A row is accepted only if it is familiar, its cells are of kinds that training had, no other class
        that needs protection is possible, and its confidence passes the calibrated level.
        If the batch has changed, fewer rows are accepted, and a warning says what has moved.
        A malformed row, such as one with text in a column of numbers, gets a reason and raises no error.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        max_error : float, default=0.02
            With 90% confidence, the error rate among the accepted rows is at most this.
            For label sets, a row's error is one minus the Jaccard index.
        coverage : float, default=0.9
            How often a set should hold the true class.
        costs : array-like or DataFrame of shape (n_classes, n_classes), default=None
            The cost of each answer, with a row for each true class. An array follows `classes_`, and a
            DataFrame names the classes. Each row then gets its cheapest label.
        capacity : float, default=None
            The share of the batch that people can take. They get the rows with the highest expected cost.
            It replaces `max_error`, so no error rate is promised.
        check_batch : bool, default=True
            Look for moved class shares and for new kinds of rows. With False, each row is judged alone.

        Returns
        -------
        DataFrame
            On X's index, with the columns `label`, `confidence`, `set` (a list of classes), `ood_score`,
            `ood`, `accept`, `reason` and `expected_cost`. The reason is empty for an accepted row.
            Without costs, the expected cost is the chance of an error.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> answers = clf.decide(X, max_error=0.2)
        >>> list(answers.columns)
        ['label', 'confidence', 'set', 'ood_score', 'ood', 'accept', 'reason', 'expected_cost']
        >>> for_review = answers[~answers["accept"]]
        """
        inputs = self._inputs(X)
        terms = Terms.checked(self._predictor.task, max_error, coverage, costs, capacity, check_batch)
        return decide_all(self._predictor, inputs, _index_of(X, count_rows(inputs)), terms)[0]

    def accept(self, X: Any, max_error: float = 0.02) -> np.ndarray:
        """Mark the rows whose answer can be used without a person looking at it.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        max_error : float, default=0.02
            With 90% confidence, the error rate among the accepted rows is at most this.
            For label sets, a row's error is one minus the Jaccard index.

        Returns
        -------
        ndarray of bool, shape (n_samples,)
            The column `accept` of `decide`, which also gives the answers and the reasons.
        """
        return self.decide(X, max_error)["accept"].to_numpy(copy=True)

    @in_float32()
    def explain(self, X: Any, words: str | None = None) -> Any:
        """Say how much each column, or each word, moved each probability. This needs the `explain` extra.

        The values are Shapley values of `predict_proba`. A row's values and its base value add up to its
        probability. They are exact for up to eight columns or words, and estimated for more.

        Parameters
        ----------
        X : table, array or texts
            Rows in any form that `fit` takes, apart from images.
        words : str, default=None
            The name of a text column. Its words are explained, and the other columns stay as they are.
            A classifier of one text alone always explains its words.

        Returns
        -------
        shap.Explanation
            `values` has the shape (n_samples, n_features_in_, n_classes), and `base_values` the shape
            (n_samples, n_classes). For words, each row has an array of the shape (n_words, n_classes), and
            its base value is its probability with an empty text.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> why = clf.explain(X[:5])
        >>> why.shape
        (5, 4, 3)
        >>> total = why.base_values + why.values.sum(1)
        >>> bool(abs(total - clf.predict_proba(X[:5])).max() < 1e-5)
        True
        """
        inputs = self._inputs(X)
        return explanation(self._predictor, inputs, words)

    @in_float32()
    def drift(self, X: Any, groups: Any = None) -> dict[str, Any]:
        """Check whether a batch of unlabelled rows has moved from the rows that the classifier knows.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        groups : array-like of shape (n_samples,), default=None
            The group of each row, such as its customer. A group's rows count as one observation.

        Returns
        -------
        dict
            drifted : bool
                Whether there are unfamiliar rows or new kinds, or a class's share or a column has moved.
            flagged : float
                The share of rows that are flagged as unfamiliar.
            expected_accuracy : float
                The accuracy to expect, judged by the confidence. For label sets, the share of labels
                expected to be right. It assumes that an input still means the label that it did.
            class_shares : dict
                For each class, the share of rows that are predicted as that class.
            columns : dict
                The five columns of a table that moved most, with their effect sizes (Cohen's h).
            reasons : list of str
                What has moved, in words. The list is empty if nothing has.
            rows : int
                The number of rows in X.
            new_share : float
                The estimated share of rows that are of kinds that training did not have.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> report = clf.drift(X + 10)
        >>> list(report)
        ['drifted', 'flagged', 'expected_accuracy', 'class_shares', 'columns', 'reasons', 'rows', 'new_share']
        >>> report["drifted"]
        True
        """
        rows = self._rows(X)
        group_ids = from_arguments(len(rows), groups=groups).group
        return drift(self._predictor, rows, group_ids)

    @in_float32()
    def suggest(self, X: Any, count: int, audit: float = 0.2) -> pd.DataFrame:
        """Choose the rows to label next.

        Before a fit, the chosen rows cover X. After one, they cover the rows of which the classifier is least
        sure. Rows that it was trained on are left out.

        Parameters
        ----------
        X : table, array, texts or images
            The unlabelled rows.
        count : int
            How many rows to return.
        audit : float, default=0.2
            The share that is drawn at random. Only those rows can calibrate, and so carry the promises.

        Returns
        -------
        DataFrame
            The rows, on X's index or else on their positions, with a table's own columns. The column
            `train_only` is False for the rows that were drawn at random. Pass it on to `fit`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> batch = VBClassifier().suggest(load_iris(as_frame=True).data, 20)
        >>> len(batch), int(batch["train_only"].sum())
        (20, 16)
        """
        is_fitted = hasattr(self, "_predictor")
        inputs = as_inputs(X, self._predictor.schema.only_text if is_fitted else "")
        config = self._predictor.config if is_fitted else self._config()
        model = self._predictor if is_fitted else featurizer_for(inputs, config)
        positions, train_only = suggest(model, inputs, count, audit, config.seed)
        index = X.index[positions] if isinstance(X, pd.DataFrame | pd.Series) else positions
        columns = (
            inputs.frame.iloc[positions].set_axis(index)
            if isinstance(inputs, Table)
            else pd.DataFrame(index=index)
        )
        return columns.assign(train_only=train_only)

    @in_float32()
    def discover(self, X: Any) -> np.ndarray:
        """Group the unfamiliar rows of a batch into candidate classes.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.

        Returns
        -------
        ndarray of int, shape (n_samples,)
            Each row's candidate, numbered from 0 for the largest, or -1 for a row that belongs to none.
        """
        rows = self._rows(X)
        return discover(self._predictor, rows)

    @in_float32()
    def unusual_columns(self, X: Any) -> list[list[str]]:
        """Name the columns in which each row of a table has a value that was rare in training.

        Parameters
        ----------
        X : table or array
            Rows with the columns that `fit` was given.

        Returns
        -------
        list of list of str
            For each row, up to three column names, the most extreme first.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> clf.unusual_columns(X[:1].assign(**{"petal width (cm)": 40.0}))
        [['petal width (cm)']]
        """
        rows = self._rows(X)
        return [
            names for batch in rows.batches(1024) for names in self._predictor.summary.profile.unusual(batch)
        ]

    @in_float32()
    def uncertainty(self, X: Any) -> pd.DataFrame:
        """Split each prediction's entropy into noise in the data and doubt of the model.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.

        Returns
        -------
        DataFrame
            On X's index, in nats. The column `total` is the entropy of the prediction. `epistemic` is the
            part that comes from disagreement between the members, and between the draws of any global
            latents. `aleatoric` is the rest.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> list(clf.uncertainty(X).columns)
        ['total', 'aleatoric', 'epistemic']
        """
        rows = self._rows(X)
        total, epistemic = self._predictor.outputs(rows, lambda batch: [batch.entropy, batch.epistemic])
        entropies = {"total": total, "aleatoric": total - epistemic, "epistemic": epistemic}
        return pd.DataFrame(entropies, _index_of(X, len(rows)))

    @in_float32()
    def report(self, X: Any, y: Any = None) -> "Report":
        """Measure the classifier on labelled rows, and make the report that the command line writes.

        Without labels, the report shows examples of the candidate classes that `discover` finds.
        If the fit had no random label, it shows each class's typical rows instead.

        Parameters
        ----------
        X : table, array, texts or images
            Held-out rows. A row that the classifier was trained on is left out, with a warning.
        y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
            The true labels. A Dataset of (input, label) pairs needs no y.

        Returns
        -------
        Report
            A page that shows itself in a notebook. Its method ``save("report.html")`` writes it to a file.
        """
        from pyro_vbc.report.notebook import report_on, report_on_unlabelled  # the plots are slow to import

        check_is_fitted(self)
        if y is None and not isinstance(X, Dataset):
            return report_on_unlabelled(
                self._predictor, Examples(as_inputs(X, self._predictor.schema.only_text))
            )
        evaluation = self._evaluation(X, y)
        return report_on(self._predictor, evaluation)

    @in_float32()
    def to_arviz(
        self,
        X: Any,
        y: Any = None,
        num_samples: int = 128,
        random_state: RandomState = 0,
        by_member: bool = False,
    ) -> Any:
        """Draw from the posterior predictive distribution, and hand the draws to ArviZ.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
            The true labels. They add the observed data and the log-likelihood of each draw.
        num_samples : int, default=128
            The number of draws in a chain.
        random_state : int, NumPy generator or None, default=0
            Seeds the draws. With None, each call differs.
        by_member : bool, default=False
            Give each member a chain of its own. Otherwise there is one chain, from the members' mixture.

        Returns
        -------
        InferenceData or DataTree
            `InferenceData` with ArviZ 0.23, and `DataTree` with ArviZ 1. Beside the posterior and its
            predictive draws, it has those of the prior.

        Examples
        --------
        The axes of `z` are the chain, the draw, the row and the latent dimension:

        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2, latent_dim=8).fit(X, y)
        >>> clf.to_arviz(X[:5], y[:5], num_samples=20, by_member=True).posterior["z"].shape
        (2, 20, 5, 8)
        """
        rows = self._rows(X)
        labels = None if y is None else self._labels(X, y)
        num_draws = checked_num_samples(num_samples)
        seed = seed_from(random_state)
        return draws.inference_data(self._predictor, rows, labels, num_draws, seed, by_member=by_member)

    @in_float32()
    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the fitted classifier to a run folder, which `load` and the command line read.

        Parameters
        ----------
        path : str or path
            The folder to write.
        overwrite : bool, default=False
            Replace a run that the folder already holds. Otherwise that raises `InputError`.

        See Also
        --------
        load : Open the folder again. It has an example.
        """
        check_is_fitted(self)
        folder.save(self._predictor, Path(path).expanduser(), overwrite)

    @classmethod
    @in_float32()
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str = "auto",
        *,
        guide: Any = None,
        prior: Any = None,
        likelihood: Any = None,
        encoder: nn.Module | None = None,
    ) -> Self:
        """Open a run folder that `save` or `pyro-vbc train` wrote.

        A run holds no code. If its guide, prior, likelihood or encoder was your own, pass that part again.

        Parameters
        ----------
        path : str or path
            The run folder.
        device : str, default='auto'
            Where to predict: 'auto', 'cpu', 'cuda' or 'cuda:N'.
        guide : path, or Guide class or instance, default=None
            Your own guide, if the run was trained with it.
        prior : path, or Prior class or instance, default=None
            Your own prior, if the run was trained with it.
        likelihood : path, or Likelihood class or instance, default=None
            Your own likelihood, if the run was trained with it.
        encoder : torch.nn.Module, default=None
            Your own encoder, if the run was trained with it. The weights come from the run.

        Returns
        -------
        VBClassifier
            The fitted classifier.

        Examples
        --------
        >>> from tempfile import TemporaryDirectory
        >>> from sklearn.datasets import load_iris
        >>> from pyro_vbc import VBClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> clf = VBClassifier(epochs=5, members=2).fit(X, y)
        >>> with TemporaryDirectory() as directory:
        ...     clf.save(f"{directory}/run")
        ...     loaded = VBClassifier.load(f"{directory}/run")
        >>> loaded.predict(X).tolist() == clf.predict(X).tolist()
        True
        """
        parts = {"guide": guide, "prior": prior, "likelihood": likelihood}
        predictor = folder.load(Path(path).expanduser(), device, encoder=encoder, **parts)
        return cls._of(predictor, parts)

    @classmethod
    def _of(cls, predictor: Predictor, own_parts: dict[str, Any]) -> Self:
        settings = dict(vars(predictor.config))
        settings["random_state"] = settings.pop("seed")
        # The config holds a class where the user passed a file, and `get_params` should give the file.
        settings |= {kind: part for kind, part in own_parts.items() if part is not None}
        return cls(**settings)._adopt(predictor)

    @property
    def module_(self) -> VariationalClassifier:
        """The plain `nn.Module` with `.model` and `.guide`, for your own `SVI`, `Predictive` or `poutine`."""
        return self._predictor.network

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the weights on the CPU, so that it opens where there is no GPU."""
        state = dict(super().__getstate__())
        predictor = state.get("_predictor")
        if predictor is not None and predictor.device.type != "cpu":
            state["_predictor"] = copy.deepcopy(predictor).cpu()
            state["_was_on"] = predictor.device
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Weights that were on a GPU go back to a GPU, if this machine has one."""
        device = state.pop("_was_on", None)
        super().__setstate__(state)
        if device is not None and torch.cuda.is_available():
            self._predictor.to(device if device.index < torch.cuda.device_count() else "cuda:0")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _config(self) -> Config:
        return config_from(self.get_params(deep=False) | {"seed": seed_from(self.random_state)})

    def _adopt(self, predictor: Predictor) -> Self:
        """Makes this estimator the fitted wrapper of `predictor`."""
        self._predictor = predictor
        config = predictor.config
        # The config has classes in place of their files, which may since have changed.
        resolved = {name: getattr(config, name) for name in (*PARTS, "order")} | {"random_state": config.seed}
        self._fitted_with = self.get_params(deep=False) | resolved
        self._features = FeatureCache()
        self._set_fitted_attributes(predictor)
        return self

    def _set_fitted_attributes(self, predictor: Predictor) -> None:
        self.classes_ = predictor.task.array
        self.temperature_ = float(predictor.network.likelihood.temperature)
        self.ood_threshold_ = float(predictor.steps.ood.threshold)
        self.label_quality_ = label_quality(predictor)
        self.history_ = predictor.record.history
        self._n_features_out = predictor.plan.dim
        # Only some kinds of data have these, so an earlier fit may have left them behind.
        for name in (
            "n_features_in_",
            "feature_names_in_",
            "layers_",
            "inferred_labels_",
            "rater_confusion_",
        ):
            if hasattr(self, name):
                delattr(self, name)
        if predictor.plan.layers:
            self.layers_ = [self.classes_[layer] for layer in predictor.plan.layers]
        if len(predictor.labels.true_classes):
            self.inferred_labels_ = inferred_labels(predictor)
        if predictor.network.likelihood.has_label_noise():
            self.rater_confusion_ = rater_confusion(predictor)
        schema = predictor.schema
        if isinstance(schema, TableSchema):
            self.n_features_in_ = len(schema.columns)
            if schema.named:
                self.feature_names_in_ = np.array([column.name for column in schema.columns], dtype=object)

    def _inputs(self, X: Any) -> Inputs:
        """X, read but not yet encoded."""
        if not hasattr(self, "_predictor"):  # the check is slow beside the prediction of one row
            check_is_fitted(self)
        return as_inputs(X, self._predictor.schema.only_text)

    def _rows(self, X: Any) -> Rows:
        """X, encoded as the training rows were."""
        inputs = self._inputs(X)
        return self._predictor.schema.encode(inputs)

    def _examples(self, X: Any, y: Any, name: str = "the data") -> Examples:
        """X and y, read but not yet encoded. Messages call them `name`."""
        return as_examples(X, y, name, self._predictor.task.names, self._predictor.schema.only_text)

    @in_float32()
    def _evaluation(self, X: Any, y: Any) -> measure.Evaluation:
        """The measurements on those of the labelled rows that the classifier was not trained on."""
        check_is_fitted(self)
        return measure.evaluate(self._predictor, fresh_rows([self._predictor], self._examples(X, y)))

    def _labels(self, X: Any, y: Any) -> Tensor:
        """y, encoded as class positions [N] or as label sets [N, C]."""
        return self._predictor.task.encode(self._examples(X, y, "y"))

    def _as_classes(self, labels: np.ndarray) -> np.ndarray:
        """Text labels [N], with each class spelt as in `classes_`. Unknown labels stay as they are."""
        if labels.dtype.kind not in "OU" or labels.ndim != 1:
            return labels
        positions = {label: self._predictor.task.find(label) for label in pd.unique(labels)}
        spellings = {label: self.classes_[at] for label, at in positions.items() if at is not None}
        return np.array([spellings.get(label, label) for label in labels])

    def _known(self, known: Any, rows: Rows) -> Tensor | None:
        """The labels on which a prediction is conditioned, as [N, C] with NaN for unknown."""
        return None if known is None else self._predictor.task.encode_known(known, len(rows))

    @in_float32()
    def _output(self, X: Any, read: Callable[[Prediction], Tensor], **options: Any) -> np.ndarray:
        """One output of the prediction, for all rows of X."""
        rows = self._rows(X)
        return self._predictor.outputs(rows, lambda batch: [read(batch)], **options)[0]


def _complete_help(cls: type) -> None:
    """Puts the shared settings into the docstring, and keeps pydantic's validators out of the signature."""
    if cls.__doc__ is not None:  # `python -OO` drops docstrings
        docstring = inspect.cleandoc(cls.__doc__)
        cls.__doc__ = docstring.replace("{options}", options_as_numpydoc())
    # As in scikit-learn, the signature shows names and defaults, and the docstring gives the types.
    vars(cls)["__init__"].__annotations__ = {}


_complete_help(VBClassifier)


def _warn_of_unused_columns(predictor: Predictor) -> None:
    if not isinstance(predictor.schema, TableSchema):
        return
    unused = [column.name for column in predictor.schema.columns if column.left_out_by_guess]
    if unused:
        warn(
            f"the columns {listing(unused)} hold IDs or what this encoder cannot read, "
            "and are not learnt from; numeric=, categorical= and text= overrule that"
        )


def _index_of(X: Any, num_rows: int) -> pd.Index:
    return X.index if isinstance(X, pd.DataFrame | pd.Series) else pd.RangeIndex(num_rows)
