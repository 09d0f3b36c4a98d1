"""The default for tables with free text: the tabular encoder, with a learnt vector for each n-gram."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.data.examples import Table
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.ngrams import Ngrams
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.encoders.spec import MANY, ByRows, Defaults
from pyro_vbc.encoders.tables.quantiles import RobustStem
from pyro_vbc.encoders.tables.tabular import RATES, Embeddings, Tabular, layers_on
from pyro_vbc.errors import InputError
from pyro_vbc.inference.encoder import Layers, Roles
from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.utils.devices import is_exporting

SHAPE: Defaults = (
    ({}, {"members": 8}),
    ({"classes": (33, MANY)}, {"hidden": 256}),
    ({"columns": (0, 1)}, {"depth": 1, "hidden": 256, "epochs": ByRows(220, -0.3, 3, 40)}),
)


class TextTable(Tabular):
    names: tuple[str, ...] = ("text",)
    auto: Any = {"images": False, "text": True}
    defaults: Defaults = (
        *Tabular.defaults,
        *SHAPE,
        # Strong decay makes an n-gram's vector fade unless it recurs, or else any text would tell rows apart.
        # Beside other columns, that would end training before they are learnt.
        ({}, {"text_width": 64, "text_dropout": 0.5, "rates": {Role.TEXT_VECTORS: (0.1, 300)} | RATES}),
        ({"columns": (0, 1)}, {"rates": {Role.TEXT_VECTORS: (0.2, 100)} | RATES}),
        ({"rows": (50_000, MANY)}, {"rates": {Role.TEXT_VECTORS: (0.2, 25)} | RATES}),
    )

    def read_text(self, table: Table, name: str) -> Column:
        return Ngrams.fit(table, name)

    def preprocessing(self, schema: Schema, own: dict[str, Any] | None, standardize: bool) -> nn.Module:
        assert isinstance(schema, TableSchema)
        if not schema.texts:
            raise InputError("the table has no column of free text for a text encoder: name one with --text")
        return TextStem(schema)

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        settings = plan.architecture
        width = max(16, settings["text_width"] // len(preprocessing.sizes))
        bags = [Bag(size, width, settings["text_dropout"]) for size in preprocessing.sizes]
        return layers_on(Inputs(preprocessing.table, settings, bags, preprocessing.slots), plan)


class TextStem(nn.Module):
    """An encoded row -> the robust inputs of its other columns, and then its texts' slots as they are."""

    def __init__(self, schema: TableSchema) -> None:
        super().__init__()
        self.table = RobustStem(*schema.layout, schema.date_bounds)
        self.date_columns = self.table.date_columns
        self.fields = len(schema.fields)
        self.slots = [column.slots for column in schema.texts]
        self.sizes = [getattr(column, "size", 0) for column in schema.texts]
        self.shape = (self.table.shape[0] + sum(self.slots),)

    def fit(self, x: Tensor) -> None:
        self.table.fit(x[:, : self.fields])

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.table(x[:, : self.fields]), x[:, self.fields :]], 1) if self.fields else x

    def low_level(self, prepared: Tensor) -> Tensor:
        """What the OOD score reads: each text's share of known n-grams, and the other columns."""
        table, *texts = prepared.split([self.table.shape[0], *self.slots], 1)
        known = [text.chunk(2, 1)[1].square().sum(1, keepdim=True) for text in texts]
        return torch.cat(known + ([self.table.low_level(table)] if self.fields else []), 1)


class Inputs(nn.Module):
    """The stem's output [..., B, columns] -> the other columns' embeddings, and then each text's."""

    def __init__(
        self, stem: RobustStem, settings: dict[str, Any], texts: list[Any], slots: list[int]
    ) -> None:
        super().__init__()
        parts = {f"text{i + 1}": text for i, text in enumerate(texts)}
        if stem.shape[0]:
            table = Embeddings(stem, settings["values"], settings["cells"], settings["input_dropout"])
            parts, slots = {"table": table} | parts, [stem.shape[0], *slots]
        for name, part in parts.items():
            self.add_module(name, part)
        self.slots, self.width = slots, sum(part.width for part in parts.values())

    def forward(self, prepared: Tensor) -> Tensor:
        pairs = zip(self.children(), prepared.split(self.slots, -1), strict=True)
        return torch.cat([part(own) for part, own in pairs], -1)


class Bag(nn.Module):
    """Codes and weights [..., B, 2 × length] -> the weighted sum [..., B, width] of the codes' vectors."""

    def __init__(self, size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.width, self.dropout = width, dropout
        self.vectors = nn.Parameter(torch.zeros(size + 1, width))

    def parameter_roles(self) -> Roles:
        return {Role.TEXT_VECTORS: self.parameters()}

    def forward(self, slots: Tensor) -> Tensor:
        codes, weights = slots.chunk(2, -1)
        codes, vectors = codes.long(), self.vectors.flatten(0, -2)
        if self.vectors.ndim == 3:  # the members' vectors lie one after the other
            codes = (
                codes
                + torch.arange(0, len(vectors), self.vectors.shape[1], device=codes.device)[:, None, None]
            )
        if is_exporting():  # ONNX has no bags
            return (weights.unsqueeze(-2) @ vectors[codes]).squeeze(-2)
        present = weights > 0
        if self.training and self.dropout:
            present &= torch.rand_like(weights) >= self.dropout
            weights = weights / (1 - self.dropout)
        if slots.is_cuda:  # leaving the empty slots out would make the host wait for their number
            codes, weights, starts = codes.flatten(0, -2), (weights * present).flatten(0, -2), None
        else:
            counts = present.sum(-1).flatten()
            codes, weights, starts = codes[present], weights[present], counts.cumsum(0) - counts
        sums = nn.functional.embedding_bag(codes, vectors, starts, mode="sum", per_sample_weights=weights)
        return sums.view(*slots.shape[:-1], self.width)
