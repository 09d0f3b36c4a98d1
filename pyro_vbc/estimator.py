"""The scikit-learn estimator."""

import copy
import os
import sys
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from tqdm import tqdm

from pyro_vbc.data.examples import Examples, on_host
from pyro_vbc.data.readers.extras import from_arguments
from pyro_vbc.data.readers.memory import as_examples, as_inputs, as_labels
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import InputError, listing, warn
from pyro_vbc.evaluation import draws
from pyro_vbc.evaluation.drift import DriftCheck, drift
from pyro_vbc.fit import defaults, swap
from pyro_vbc.fit.fit import fit
from pyro_vbc.fit.recalibrate import recalibrate
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins.custom import config_from
from pyro_vbc.predictor.decide import as_frame, decide, gather_evidence, warn_if_nothing_can_be_accepted
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import LARGEST, Config, Options
from pyro_vbc.store import folder
from pyro_vbc.utils.devices import in_float32


@dataclass(eq=False, repr=False)
class VBClassifier(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator, Options
):
    """The Variational Bayes Classifier: calibrated probabilities and an OOD score from one forward pass.

    X is an array, a DataFrame, a sparse matrix, images (an array or a list of files) or a torch Dataset.
    A 2-D y of 0 and 1 is multi-label. docs/reference.md lists the further keyword arguments.

    Parameters
    ----------
    guide : "lvvc", "fvvc", "distance", "lowrank", a .py file, or a `Guide` class or instance
    prior : "orthogonal", "free", "simplex", "mixture", a .py file, or a `Prior` class or instance
    encoder : "auto", "tabular", "text", "mlp", "cnn", "fast-cnn", "fast-cnn-wide", "resnet20",
        "resnet56", "resnet110", "resnet34", "timm:NAME", "hf:NAME", or a module
    partition : "learnt", "random", or a list of layers, each a list of labels
    class_weight : None, "balanced", or a dict from class to weight
    numeric, categorical, text : the names or positions of columns, to overrule how they are read
    random_state : the seed. None takes a new one for each fit.
    verbose : show how the data was read, and a progress bar
    callbacks : functions, each of which is called with a dict of figures after every epoch
    """

    guide: Any = "lvvc"
    prior: Any = "orthogonal"
    encoder: Any = "auto"
    _: KW_ONLY
    partition: Any = "learnt"
    class_weight: dict[Any, float] | str | None = None
    numeric: Any = ()
    categorical: Any = ()
    text: Any = ()
    random_state: Any = 0
    verbose: bool = False
    callbacks: Any = ()

    @in_float32()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """A Dataset of (input, label) pairs needs no y. No split cuts one of the `groups`."""
        log = (lambda line: tqdm.write(line, sys.stderr)) if self.verbose else None
        config, examples = self._config(), as_examples(X, y)
        examples = replace(examples, extras=from_arguments(len(examples), sample_weight, groups))
        fitted = fit(examples, config, log=log, callbacks=self._callbacks())
        columns = fitted.schema.columns if isinstance(fitted.schema, TableSchema) else []
        if unused := [column.name for column in columns if column.left_out_by_guess]:
            warn(
                f"the columns {listing(unused)} hold IDs or what this encoder cannot read, "
                "and are not learnt from; numeric=, categorical= and text= overrule that"
            )
        return self._adopt(fitted)

    @in_float32()
    def swap(self, X: Any, y: Any = None, **changes: Any) -> Self:
        """A new classifier with this one's trained encoder and another `guide`, `prior` or objective.

        X and y are the rows that `fit` was given. Their features are computed at the first swap and kept.
        """
        check_is_fitted(self)
        swap.check_changes(changes)
        # The settings of the fit count, and not any that were set since.
        new = type(self)(**self._fitted_with | changes)
        examples = self._examples(X, y)
        swapped = swap.swap(
            self._predictor,
            examples,
            new._config(),
            set(changes),
            self._features,
            folder.split_of,
            new._callbacks(),
        )
        new._adopt(swapped)._features = self._features
        new._fitted_with |= {name: self._fitted_with[name] for name in defaults.RECIPE}
        return new

    @in_float32()
    def recalibrate(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """A new classifier with the same weights, whose calibration and promises come from these new rows."""
        check_is_fitted(self)
        examples = self._examples(X, y)
        examples = replace(examples, extras=from_arguments(len(examples), None, groups))
        # Of the settings that may have been changed since the fit, only this one needs no training.
        settings = self._fitted_with | {"false_alarm_rate": self.false_alarm_rate}
        return type(self)(**settings)._adopt(recalibrate(self._predictor, examples, self.false_alarm_rate))

    def predict(self, X: Any, known: Any = None) -> np.ndarray:
        """Classes [N], or 0/1 decisions [N, C]. For `known`, see `predict_proba`."""
        decisions = self._output(X, "decisions", known)
        return self._predictor.task.decode(decisions)

    def predict_proba(self, X: Any, known: Any = None) -> np.ndarray:
        """Calibrated probabilities [N, C].

        Multi-label: `known` is a dict from label to 0 or 1, for all rows, or an [N, C] array with NaN
        where a label is not known. The other labels' probabilities are then conditional on those.
        """
        return self._output(X, "probs", known)

    def predict_log_proba(self, X: Any, known: Any = None) -> np.ndarray:
        """The log of `predict_proba`. It is about -87 where a probability has rounded to 0."""
        return np.log(self.predict_proba(X, known).clip(np.finfo(np.float32).tiny))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. For label sets, it is the share of rows whose whole set is right."""
        check_is_fitted(self)
        sample_weight = on_host(sample_weight)
        if self._predictor.task.is_multiclass:
            return super().score(X, as_labels(y)[0], sample_weight)
        truth = self._labels(X, y).numpy()
        right = ((truth == self.predict(X)) | np.isnan(truth)).all(1)
        return float(np.average(right, weights=sample_weight))

    def log_prob(self, X: Any, y: Any) -> np.ndarray:
        """log p(y|x), [N]. For a label set it is the joint probability, with unknown labels summed out."""
        check_is_fitted(self)
        return self._output(X, "log_likelihood", y=self._labels(X, y))

    def transform(self, X: Any) -> np.ndarray:
        """Mean embeddings [N, k]."""
        return self._output(X, "embedding")

    @in_float32()
    def sample(self, X: Any, num_samples: int = 128, random_state: Any = None) -> draws.Draws:
        """Posterior-predictive draws through `Predictive`. Without `random_state`, each call differs."""
        rows = self._rows(X)
        return draws.sample(self._predictor, rows, _count(num_samples), _seed(random_state))

    def ood_score(self, X: Any) -> np.ndarray:
        """[N]; higher is less familiar. A score above `ood_threshold_` is flagged."""
        return self._output(X, "ood_score")

    def predict_set(self, X: Any, coverage: float = 0.9, per_class: bool = True) -> np.ndarray:
        """[N, C] booleans that hold the truth for the share `coverage` of each class, or of all rows."""
        return self._output(X, "sets", coverage=coverage, per_class=per_class)

    @in_float32()
    def decide(self, X: Any, max_error: float = 0.02, coverage: float = 0.9) -> pd.DataFrame:
        """Answer each row, and say whether the answer can be used without a person looking at it.

        A row is accepted only if it is familiar, its cells are of kinds that training had, its set holds no
        other class, and its confidence passes the calibrated level. A batch that has drifted gets a warning.

        Parameters
        ----------
        X : table, array, texts or images
            Rows in any form that `fit` takes.
        max_error : float, default=0.02
            With 90% confidence, the error rate among the accepted rows is at most this.
            For label sets, a row's error is one minus the Jaccard index.
        coverage : float, default=0.9
            How often a set should hold the true class.

        Returns
        -------
        DataFrame
            On X's index, with the columns `label`, `confidence`, `set` (a list of classes), `ood_score`,
            `ood`, `accept` and `reason`. The reason is empty for an accepted row.
        """
        rows = self._rows(X)
        fitted, check, parts = self._predictor, DriftCheck(self._predictor), []
        warn_if_nothing_can_be_accepted(fitted, max_error, coverage)
        for where, evidence in gather_evidence(fitted, rows, coverage):
            check.add(rows.subset(np.arange(where.start, where.stop)), evidence.decisions, evidence.ood_score)
            parts.append(as_frame(fitted.task, evidence, decide(fitted, evidence, max_error)))
        check.warn_if_drifted()
        answers = pd.concat(parts, ignore_index=True)
        return answers.set_axis(X.index) if isinstance(X, pd.DataFrame | pd.Series) else answers

    def accept(self, X: Any, max_error: float = 0.02) -> np.ndarray:
        """[N] booleans that mark the rows that need no person. It is the column `accept` of `decide`."""
        return self.decide(X, max_error)["accept"].to_numpy(copy=True)

    @in_float32()
    def drift(self, X: Any, groups: Any = None) -> dict[str, Any]:
        """Whether these unlabelled rows have moved, where, and the accuracy to expect on them.

        Rows of one of the `groups`, such as a customer's, count as one observation.
        """
        rows = self._rows(X)
        return drift(self._predictor, rows, from_arguments(len(rows), None, groups).get("group"))

    @in_float32()
    def unusual_columns(self, X: Any) -> list[list[str]]:
        """For each row of a table, up to three columns whose value is rare, the most extreme first."""
        rows = self._rows(X)
        return [names for batch in rows.batches(1024) for names in self._predictor.profile.unusual(batch)]

    @in_float32()
    def uncertainty(self, X: Any) -> pd.DataFrame:
        """The entropy in nats: "total", and its parts "aleatoric" and "epistemic" (between members)."""
        rows = self._rows(X)
        total, epistemic = self._predictor.outputs(rows, "entropy", "epistemic")
        parts = {"total": total, "aleatoric": total - epistemic, "epistemic": epistemic}
        return pd.DataFrame(parts, index=X.index if isinstance(X, pd.DataFrame | pd.Series) else None)

    @in_float32()
    def to_arviz(
        self, X: Any, y: Any = None, num_samples: int = 128, random_state: Any = 0, by_member: bool = False
    ) -> Any:
        """The draws as ArviZ's `InferenceData` (0.23) or `DataTree` (1.x).

        They are one chain from the mixture. With `by_member`, each member gives a chain of `num_samples`.
        """
        rows, labels = self._rows(X), None if y is None else self._labels(X, y)
        return draws.inference_data(
            self._predictor, rows, labels, _count(num_samples), _seed(random_state), by_member=by_member
        )

    @in_float32()
    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the run folder that the command line reads."""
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
        encoder: nn.Module | None = None,
    ) -> Self:
        """Open a run. A run holds no code, so parts that were your own objects must be passed again."""
        loaded = folder.load(Path(path).expanduser(), device, guide=guide, prior=prior, encoder=encoder)
        files = {name: part for name, part in (("guide", guide), ("prior", prior)) if part is not None}
        settings = vars(loaded.config) | files
        return cls(random_state=settings.pop("seed"), **settings)._adopt(loaded)

    @property
    def module_(self) -> VariationalClassifier:
        """The plain `nn.Module` with `.model` and `.guide`, for your own `SVI`, `Predictive` or `poutine`."""
        return self._predictor.network

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the weights on the CPU, so that it opens where there is no GPU."""
        state = dict(super().__getstate__())
        if (fitted := state.get("_predictor")) is not None and fitted.device.type != "cpu":
            state |= {"_predictor": copy.deepcopy(fitted).cpu(), "_was_on": fitted.device}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        device = state.pop("_was_on", None)
        super().__setstate__(state)
        if device is not None and torch.cuda.is_available():
            self._predictor.to(device if device.index < torch.cuda.device_count() else "cuda:0")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _config(self) -> Config:
        return config_from(self.get_params(deep=False) | {"seed": _seed(self.random_state)})

    def _callbacks(self) -> list[Any]:
        given = self.callbacks or ()
        listed = list(given) if isinstance(given, list | tuple) else [given]
        if not all(map(callable, listed)):
            raise InputError(f"callbacks must be a list of functions that take a dict, not {given!r}")
        return listed

    def _adopt(self, fitted: Predictor) -> Self:
        self._predictor, inputs, config = fitted, fitted.schema, fitted.config
        # The config has classes in place of their files, which may since have changed.
        own = {"guide": config.guide, "prior": config.prior, "random_state": config.seed}
        self._fitted_with = self.get_params(deep=False) | own
        self._features = swap.FeatureCache()
        self.classes_ = fitted.task.array
        self.temperature_ = float(fitted.network.likelihood.temperature)
        self.ood_threshold_ = float(fitted.steps.ood.threshold)
        self.label_quality_ = np.full(fitted.record.source_rows or fitted.record.rows.total, np.nan)
        if len(fitted.label_quality):
            places = slice(None) if fitted.split.source is None else fitted.split.source
            self.label_quality_[places] = fitted.label_quality.cpu().numpy()
        self.history_ = fitted.record.history
        self._n_features_out = fitted.plan.dim
        for stale in ("n_features_in_", "feature_names_in_", "layers_"):
            if hasattr(self, stale):
                delattr(self, stale)
        if fitted.plan.layers:
            self.layers_ = [self.classes_[layer] for layer in fitted.plan.layers]
        if isinstance(inputs, TableSchema):
            self.n_features_in_ = len(inputs.columns)
            if inputs.named:
                self.feature_names_in_ = np.array([column.name for column in inputs.columns], dtype=object)
        return self

    def _rows(self, X: Any) -> Rows:
        if not hasattr(self, "_predictor"):  # the check is slow beside the prediction of one row
            check_is_fitted(self)
        return self._predictor.schema.encode(as_inputs(X, self._predictor.schema.only_text))

    def _examples(self, X: Any, y: Any, name: str = "the data") -> Examples:
        return as_examples(X, y, name, self._predictor.task.names, self._predictor.schema.only_text)

    def _labels(self, X: Any, y: Any) -> Tensor:
        return self._predictor.task.encode(self._examples(X, y, "y"))

    @in_float32()
    def _output(self, X: Any, name: str, known: Any = None, **options: Any) -> np.ndarray:
        rows = self._rows(X)
        known = None if known is None else self._predictor.task.encode_known(known, len(rows))
        return self._predictor.outputs(rows, name, known=known, **options)[0]


def _seed(random_state: Any) -> int:
    """None takes fresh entropy, and leaves NumPy's global generator alone."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    if not isinstance(random_state, Integral) or not 0 <= int(random_state) < 2**32:
        raise InputError(
            f"random_state must be None, a NumPy generator or a whole number from 0, not {random_state!r}"
        )
    return int(random_state)


def _count(num_samples: Any) -> int:
    if not isinstance(num_samples, Integral) or int(num_samples) < 1:
        raise InputError(f"num_samples must be a whole number from 1, not {num_samples!r}")
    if int(num_samples) > LARGEST["num_draws"]:
        raise InputError(f"num_samples is {num_samples:,}, and the limit is {LARGEST['num_draws']:,}")
    return int(num_samples)
