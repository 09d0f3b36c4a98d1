"""A fit before the first label. The rows that are most typical of each name stand in for labelled rows."""

from dataclasses import replace

import numpy as np
import torch

from pyro_vbc.data.declared import with_declared_classes
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.labels import lacks_label
from pyro_vbc.data.readers.metadata import take_train_only_column
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.selection import CHOSEN
from pyro_vbc.data.splits import Split
from pyro_vbc.errors import InputError, listing
from pyro_vbc.features.backbones import with_default_backbones
from pyro_vbc.features.names import named_rows, phrases
from pyro_vbc.features.neighbours import neighbour_graph, neighbour_view
from pyro_vbc.features.unlabelled import featurizer_for
from pyro_vbc.fit.name_beliefs import name_beliefs
from pyro_vbc.fit.pool import MOST_ROWS
from pyro_vbc.predictor.predictor import Predictor, TrainingLabels
from pyro_vbc.predictor.record import RowCounts
from pyro_vbc.settings.config import Config
from pyro_vbc.tasks import task_of

_MOST_STAND_INS = 20
_TYPICAL_SHARE = 0.5
"""Of each class's rows, at most so many and at most this share stand in for labelled ones."""


def starts_from_names(examples: Examples, config: Config) -> bool:
    return bool(config.classes) and bool(lacks_label(examples).all())


def with_stand_in_labels(examples: Examples, config: Config, progress: bool) -> Examples:
    """The examples, of which each class's most typical ones have its label and count as chosen."""
    examples = with_declared_classes(take_train_only_column(replace(examples, labels=None)), config.classes)
    task = task_of(examples)
    told = phrases(config.classes)
    silent = [label for label in task.classes if label not in told]
    if silent:
        raise InputError(
            f"no row has a label, and the classes {listing(silent, 5)} have no names that say what they are: "
            "give each a description, or label some rows"
        )
    config = with_default_backbones(config, examples.inputs)
    featurizer = featurizer_for(examples.inputs, config)
    names = named_rows(featurizer, config, task.classes)
    if names is None:
        raise InputError(
            "no row has a label, and names can teach only a frozen model of text alone, or of photos with "
            "a text half: name the label column, or label some rows, which suggest can choose"
        )
    sample = np.sort(np.random.default_rng(config.seed).permutation(len(examples))[:MOST_ROWS])
    rows = featurizer.features(featurizer.schema.encode(examples.inputs[sample], Missing()), progress)
    view, name_view = neighbour_view(featurizer, rows, names.rows).split([len(rows), len(names.rows)])
    beliefs = name_beliefs(view, neighbour_graph(view), name_view)
    likeliest = beliefs.argmax(1)
    labels = np.full(len(examples), None)
    for position in np.unique(likeliest):
        own = np.flatnonzero(likeliest == position)
        count = min(_MOST_STAND_INS, max(1, round(_TYPICAL_SHARE * len(own))))
        typical = own[np.argsort(-beliefs[own, position], kind="stable")[:count]]
        labels[sample[typical]] = task.classes[position]
    return replace(examples, labels=labels).with_metadata(
        selection=np.full(len(examples), CHOSEN), rater=None
    )


def without_stand_ins(predictor: Predictor) -> Predictor:
    """The predictor, with no trace that some of its rows were taken as labelled."""
    record, summary = predictor.record, predictor.summary
    for name in ("hashes", "chosen_hashes", "repeated_hashes"):
        summary.register_buffer(name, torch.zeros(0, dtype=torch.int64))
    pool = record.pool and replace(record.pool, rows=record.pool.rows + record.rows.total)
    record = replace(record, rows=RowCounts(), pool=pool, digest="", leaks=[])
    return Predictor(predictor, summary, TrainingLabels(), Split(), record)
