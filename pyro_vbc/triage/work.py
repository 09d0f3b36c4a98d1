"""`Triage`, the loop that gets every row answered."""

import os
import sys
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from pyro_vbc.data.digests import row_keys
from pyro_vbc.data.examples import Examples, ImageFiles, Inputs, Table
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.errors import InputError, warn
from pyro_vbc.estimator import VBClassifier
from pyro_vbc.triage import planning, progress
from pyro_vbc.triage.answers import as_series, codes_of, describe_new_classes
from pyro_vbc.triage.database import write_settings
from pyro_vbc.triage.learner import Learner, Lesson
from pyro_vbc.triage.ledger import Ledger
from pyro_vbc.triage.report import write_report
from pyro_vbc.triage.settings import check_readable, keep_schema, opened
from pyro_vbc.triage.stored_inputs import like_earlier, read_inputs, storable, write_inputs
from pyro_vbc.utils.devices import in_float32


class Triage:
    """Get every row answered, by people or by a model, at a promised error rate and with little work.

    `ask` says which rows people should label next, and `tell` takes their labels. The model learns from
    them, and answers the other rows once a random audit has shown that it may. It answers them in groups,
    called releases. The chance that a release goes out with more than `max_error` of its answers
    differing from what people would say is at most 10%, whatever the rows are.

    Parameters
    ----------
    path : str or path-like
        The work folder, which holds all state. It is made if it holds no work yet.
    classifier : VBClassifier, optional
        The model's settings, with any `classes`. If it is fitted, the work starts from what it knows.
        It is never changed. To open a folder again, it is needed only if it has parts of your own.
    max_error : float, optional
        The largest share of a release's answers that may be wrong. A new folder gets 0.05 by default.

    Examples
    --------
    >>> import tempfile
    >>> import pandas as pd
    >>> from pyro_vbc import Triage, VBClassifier
    >>> work = Triage(tempfile.mkdtemp(), VBClassifier(classes=["small", "large"]))
    >>> ids = work.add(pd.DataFrame({"size": [1, 2, 80, 90]}))
    >>> while len(todo := work.ask(200)):
    ...     work.tell(todo["size"].map(lambda size: "small" if size < 50 else "large"))  # people do this
    >>> work.answers()["label"].tolist()
    ['small', 'small', 'large', 'large']
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        classifier: VBClassifier | None = None,
        max_error: float | None = None,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        config, own_parts = opened(self.path, classifier, max_error)
        shows_progress = (
            sys.stderr.isatty() or "ipykernel" in sys.modules or bool(classifier and classifier.verbose)
        )
        self._learner = Learner(self.path, config, own_parts, shows_progress)
        self._calibrated: tuple[int, VBClassifier] | None = None
        """The last `classifier`, and how many labels had been told by then."""

    def add(self, X: Any, y: Any = None) -> np.ndarray:
        """Add rows that need an answer, at any time. The folder keeps a copy of them.

        Parameters
        ----------
        X : array-like, DataFrame, or list of texts or image files
            Any rows that `VBClassifier.fit` takes, of the same kind as the earlier ones.
        y : array-like of shape (n_samples,), optional
            Labels that the rows have already, with None for the others. They train, and are no audit.

        Returns
        -------
        ids : ndarray of shape (n_samples,)
            They count from 0, in the order in which the rows were added.
        """
        return self._add(as_examples(X, y, may_lack_labels=True))

    @in_float32()
    def ask(self, count: int = 200) -> pd.DataFrame:
        """Get the rows that people should label next. The model first learns from the latest labels.

        A row comes again until it is labelled or set aside. Before `tell`, another call gives the same rows.

        Parameters
        ----------
        count : int, default=200
            The most rows to return. Fewer come if their labels should be seen before more are asked for.

        Returns
        -------
        todo : DataFrame
            On the rows' ids, with a table's columns, or the column `image` for image files. It is empty when
            no row is open. Nothing shows which rows are audited, or what the model would answer.
        """
        if not isinstance(count, Integral) or count < 1:
            raise InputError(f"count must be a whole number from 1, not {count!r}")
        # Training takes long, so it does not hold the database. Labels can be told meanwhile.
        with FileLock(self.path / ".ask.lock"):
            while True:
                with Ledger.of(self.path, writes=True) as ledger:
                    inputs = read_inputs(ledger.database, self.path) if len(ledger.rows) else np.zeros(0)
                    if not _is_round_due(ledger, count):
                        break
                    planning.give_up_hopeless_audit(ledger)
                if planning.is_training_due(ledger):
                    self._renew_guesses(ledger, inputs)
                self._send_round(ledger, inputs, count)
        # The order must not show which rows were chosen and which were drawn.
        waiting = ledger.rows["round"].iloc[ledger.waiting].sort_values(kind="stable")
        return _shown(inputs, np.sort(waiting.index[:count]))

    def tell(self, labels: pd.Series) -> None:
        """Give people's labels. They are safe on disk when this returns.

        Parameters
        ----------
        labels : Series or dict
            On the rows' ids: any part of what `ask` gave, in any order. An empty label leaves its row open,
            and "?" sets it aside. A label for a row that has an answer corrects it. A label that is no class
            yet becomes one, and a warning names it.
        """
        with Ledger.of(self.path, writes=True) as ledger:
            note = record(ledger, as_series(labels, len(ledger.rows)))
        if note:
            warn(note)

    def answers(self) -> pd.DataFrame:
        """Get each row's answer so far.

        Returns
        -------
        answers : DataFrame
            On all ids, with the columns `label` and `source`, which is "person", "model" or "open".
            The label is None for an open row, and for one that a person has set aside.
        """
        with Ledger.of(self.path) as ledger:
            return progress.answers(ledger)

    def status(self) -> dict[str, Any]:
        """Say where the work stands, and write the folder's report.html. Nothing is trained for this.

        Returns
        -------
        status : dict
            The counts `rows`, `by_people`, `by_model` and `open`. `audited_error` is the share of wrong
            answers that the releases' audits found, or None before the first release. `labels_to_go`
            estimates how many more labels the open rows need, if the model learnt nothing more.
        """
        with Ledger.of(self.path) as ledger:
            status = progress.status(ledger)
        write_report(self.path, ledger)
        return status

    @property
    @in_float32()
    def classifier(self) -> VBClassifier:
        """A classifier that is fitted to all labels so far, to save, explain or export.

        It is an ordinary fit, which takes its time. It is calibrated on a random sample of the work's rows.
        """
        with Ledger.of(self.path) as ledger:
            if not len(ledger.rows):
                raise InputError(f"{self.path} has no rows yet: add some")
            num_told, inputs = ledger.num_told, read_inputs(ledger.database, self.path)
        if self._calibrated is None or self._calibrated[0] != num_told:
            predictor = self._learner.calibrated(_lesson(ledger, inputs))
            self._calibrated = (num_told, VBClassifier._of(predictor, self._learner.own_parts))
        return self._calibrated[1]

    def _add(self, examples: Examples) -> np.ndarray:
        if examples.labels is not None and examples.labels.ndim == 2:
            raise InputError(f"Triage takes one class a row, and {examples.name} has a set of labels a row")
        with Ledger.of(self.path, writes=True) as ledger:
            inputs = like_earlier(storable(examples.inputs), ledger.database)
            check_readable(inputs, ledger.settings, self._learner.config)
            names = inputs.paths if isinstance(inputs, ImageFiles) else [""] * len(examples)
            ids = ledger.add_rows(map(str, names), row_keys(inputs))
            write_inputs(ledger.database, self.path, int(ids[0]), inputs)
            labels = {} if examples.labels is None else pd.Series(examples.labels, ids)
            had_classes = bool(ledger.classes)
            note = record(ledger, as_series(labels, len(ledger.rows)))
        if note and had_classes:
            warn(note)
        return ids

    def _renew_guesses(self, before: Ledger, inputs: Inputs) -> None:
        ids = before.unasked
        guesses = self._learner.guesses(_lesson(before, inputs), ids)
        if guesses is None:
            return
        with Ledger.of(self.path, writes=True) as ledger:
            is_open = np.isin(ids, ledger.unasked)
            codes = codes_of(guesses.labels[is_open], ledger)
            ledger.update(ids[is_open], guess=codes, doubt=guesses.doubts[is_open].astype(float))
            keep_schema(ledger.database, self._learner.predictor)
            write_settings(ledger.database, trained_at=before.num_told, classes_trained=len(before.classes))

    def _send_round(self, before: Ledger, inputs: Inputs, count: int) -> None:
        """Since `before`, another process may have added rows, or told the labels that end an audit."""
        view = self._learner.view(inputs) if planning.may_teach(before) else None
        with Ledger.of(self.path, writes=True) as ledger:
            unasked = np.intersect1d(before.unasked, ledger.unasked)
            if len(unasked) and ledger.running == before.running:
                size, seed = count - len(ledger.waiting), self._learner.config.seed
                planning.Planner(ledger, size, view, seed).send_round(unasked)
                write_settings(ledger.database, asked_at=ledger.num_told)


def record(ledger: Ledger, labels: pd.Series) -> str:
    """Keeps the labels. Returns a note that names any new classes."""
    num_classes = len(ledger.classes)
    ledger.record(labels.index.to_numpy(int), codes_of(labels, ledger))
    return describe_new_classes(ledger.classes, num_classes) if len(ledger.classes) > num_classes else ""


def _is_round_due(ledger: Ledger, count: int) -> bool:
    """New rows join those that still wait only once people have answered some."""
    has_news = ledger.num_told != ledger.settings.get("asked_at")
    num_waiting = len(ledger.waiting)
    return bool(len(ledger.unasked)) and (not num_waiting or (has_news and num_waiting < count))


def _lesson(ledger: Ledger, inputs: Inputs) -> Lesson:
    labelled = ledger.labelled
    labels = ledger.labels_of(ledger.rows["label"].iloc[labelled])
    return Lesson(inputs, labelled, labels, ledger.selection(labelled))


def _shown(inputs: Inputs, ids: np.ndarray) -> pd.DataFrame:
    index = pd.Index(ids, name="id")
    if isinstance(inputs, Table):
        return inputs.frame.iloc[ids].set_axis(index)
    if isinstance(inputs, ImageFiles):
        return pd.DataFrame({"image": list(map(str, inputs[ids].paths))}, index)
    return pd.DataFrame(index=index)
