"""The default for tables with free text: the tabular encoder, with a learnt vector for each n-gram."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.ngrams import Ngrams
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.encoders.spec import UNBOUNDED, ByRows, Condition, Defaults, ood_score
from pyro_vbc.encoders.tables.quantiles import RobustStem
from pyro_vbc.encoders.tables.tabular import RATES, Embeddings, Tabular, residual_mlp
from pyro_vbc.errors import InputError
from pyro_vbc.inference.encoder import Layers, Roles
from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.utils.devices import is_exporting

TEXT_NETWORK_DEFAULTS: Defaults = (
    ({}, {"members": 8}),
    ({"classes": (33, UNBOUNDED)}, {"hidden": 256}),
    ({"columns": (0, 1)}, {"depth": 1, "hidden": 256, "epochs": ByRows(220, -0.3, 3, 40)}),
)
"""What both encoders of text change in the defaults of the tabular encoder."""


class TextTable(Tabular):
    names: tuple[str, ...] = ("text",)
    auto: Condition | None = {"images": False, "text": True}
    bfloat16_from = UNBOUNDED
    defaults: Defaults = (
        *Tabular.defaults,
        *TEXT_NETWORK_DEFAULTS,
        # Strong weight decay makes an n-gram's vector fade unless the n-gram recurs. Without it, any text
        # would let the network memorise its rows, and training would end before other columns are learnt.
        ({}, {"text_width": 64, "text_dropout": 0.5, "rates": {Role.TEXT_VECTORS: (0.1, 300)} | RATES}),
        ({"columns": (0, 1)}, {"rates": {Role.TEXT_VECTORS: (0.2, 100)} | RATES}),
        ({"rows": (50_000, UNBOUNDED)}, {"rates": {Role.TEXT_VECTORS: (0.2, 25)} | RATES}),
        ({"multiclass": True, "columns": (0, 1)}, ood_score(0.2, direction=1, input_distance=0.25)),
    )

    def read_text(self, table: Table, name: str) -> Column:
        return Ngrams.fit(table, name)

    def preprocessing(
        self, schema: Schema, backbone_settings: dict[str, Any] | None, standardize: bool
    ) -> nn.Module:
        assert isinstance(schema, TableSchema)
        if not schema.texts:
            raise InputError("the table has no column of free text for a text encoder: name one with --text")
        return TextStem(schema)

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        settings = plan.architecture
        width = max(16, settings["text_width"] // len(preprocessing.vocabulary_sizes))
        bags = [Bag(size, width, settings["text_dropout"]) for size in preprocessing.vocabulary_sizes]
        return residual_mlp(TableAndTexts(preprocessing.table, settings, bags, preprocessing.slots), plan)


class TextStem(nn.Module):
    """Passes a table's other columns through a `RobustStem`, and its texts on as they are.

    An encoded row has the other columns first. Then each text has a fixed number of slots, which hold its
    n-grams or its tokens.
    """

    def __init__(self, schema: TableSchema) -> None:
        super().__init__()
        self.table = RobustStem(*schema.layout, schema.date_bounds)
        self.date_columns = self.table.date_columns
        self.fields = len(schema.fields)
        self.slots = [column.slots for column in schema.texts]
        self.vocabulary_sizes = [getattr(column, "size", 0) for column in schema.texts]
        self.shape = (self.table.shape[0] + sum(self.slots),)

    def fit(self, x: Tensor) -> None:
        self.table.fit(x[:, : self.fields])

    def forward(self, x: Tensor) -> Tensor:
        if not self.fields:
            return x
        return torch.cat([self.table(x[:, : self.fields]), x[:, self.fields :]], 1)

    def low_level(self, prepared: Tensor) -> Tensor:
        """What the OOD score reads: each text's share of known n-grams, and the other columns."""
        table, *texts = prepared.split([self.table.shape[0], *self.slots], 1)
        weights = [text.chunk(2, 1)[1] for text in texts]
        # The weights of all of a text's n-grams have a norm of 1, and only the known ones are in its slots.
        parts = [text_weights.square().sum(1, keepdim=True) for text_weights in weights]
        if self.fields:
            parts.append(self.table.low_level(table))
        return torch.cat(parts, 1)


class TableAndTexts(nn.Module):
    """The stem's output [..., B, columns] -> the other columns' embeddings, and then each text's."""

    def __init__(
        self, stem: RobustStem, settings: dict[str, Any], texts: list[Any], slots: list[int]
    ) -> None:
        """Each of `texts` is a module that embeds one text, from as many columns as `slots` gives for it."""
        super().__init__()
        parts = {}
        self.input_widths = list(slots)
        if stem.shape[0]:
            parts["table"] = Embeddings(
                stem, settings["values"], settings["cells"], settings["input_dropout"]
            )
            self.input_widths.insert(0, stem.shape[0])
        parts |= {f"text{number}": text for number, text in enumerate(texts, 1)}
        for name, part in parts.items():
            self.add_module(name, part)
        self.width = sum(part.width for part in parts.values())

    def forward(self, prepared: Tensor) -> Tensor:
        pairs = zip(self.children(), prepared.split(self.input_widths, -1), strict=True)
        return torch.cat([embed(columns) for embed, columns in pairs], -1)


class Bag(nn.Module):
    """A bag of n-grams: the weighted sum of their learnt vectors.

    The n-grams' codes, then their weights [..., B, 2 × length] -> [..., B, width]. Code 0 is an empty slot.
    """

    def __init__(self, vocabulary_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.width = width
        self.dropout = dropout
        self.vectors = nn.Parameter(torch.zeros(vocabulary_size + 1, width))

    def parameter_roles(self) -> Roles:
        return {Role.TEXT_VECTORS: self.parameters()}

    def forward(self, slots: Tensor) -> Tensor:
        codes, weights = slots.chunk(2, -1)
        codes = codes.long()
        vectors = self.vectors.flatten(0, -2)
        if self.vectors.ndim == 3:  # an ensemble, whose members' vectors now lie one after the other
            member_starts = torch.arange(0, len(vectors), self.vectors.shape[1], device=codes.device)
            codes = codes + member_starts[:, None, None]
        if is_exporting():  # ONNX has no embedding_bag
            return (weights.unsqueeze(-2) @ vectors[codes]).squeeze(-2)
        present = weights > 0
        if self.training and self.dropout:
            present &= torch.rand_like(weights) >= self.dropout
            weights = weights / (1 - self.dropout)
        if slots.is_cuda:  # leaving the empty slots out would make the host wait for the GPU to count them
            codes = codes.flatten(0, -2)
            weights = (weights * present).flatten(0, -2)
            offsets = None
        else:
            counts = present.sum(-1).flatten()
            codes = codes[present]
            weights = weights[present]
            offsets = counts.cumsum(0) - counts
        sums = nn.functional.embedding_bag(codes, vectors, offsets, mode="sum", per_sample_weights=weights)
        return sums.view(*slots.shape[:-1], self.width)
