"""Text through a frozen language model. Its embeddings are computed once, and the tabular encoder follows."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.data.examples import Table
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.tokens import Tokens
from pyro_vbc.encoders import hub
from pyro_vbc.encoders.tables.ngrams import SHAPE, Inputs, TextStem, TextTable
from pyro_vbc.encoders.tables.tabular import RATES, Tabular, WindowDropout, layers_on
from pyro_vbc.errors import InputError
from pyro_vbc.inference.encoder import Layers, Roles
from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.utils.devices import is_exporting

MOST_TOKENS = 256
_TOKENS_AT_ONCE = 4096


class Sentences(TextTable):
    """Its setting is "text:" and then `Config.text_encoder`."""

    names, auto, costly_stem = ("text:NAME",), None, True
    defaults = (
        *Tabular.defaults,
        *SHAPE,
        # Beside other columns, the embedding enters as slowly as the n-grams do, and for the same reason.
        ({}, {"text_width": 64, "text_dropout": 0.3, "rates": {Role.TEXT_VECTORS: (0.1, 300)} | RATES}),
        ({"columns": (0, 1)}, {"text_width": 0, "learning_rate": 0.008}),
    )

    @property
    def _name(self) -> str:
        return self.setting.removeprefix("text:").removeprefix("hf:")

    def read_text(self, table: Table, name: str) -> Column:
        hub.config(self._name, "input_ids")
        tokenizer = hub.fetch("AutoTokenizer", self._name)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"the tokenizer of {self._name!r} cannot be saved without its code: take another"
            )
        positions = hub.config(self._name, "input_ids").get("max_position_embeddings", MOST_TOKENS + 2)
        length = min(MOST_TOKENS, tokenizer.model_max_length, positions - 2)  # RoBERTa reserves two
        return Tokens(name, length=length, tokenizer=tokenizer.backend_tokenizer.to_str())

    def own_preprocessing(self) -> dict[str, Any]:
        return {"model": hub.config(self._name, "input_ids"), "first_token": hub.pools_first(self._name)}

    def backbone(self, download: bool) -> nn.Module:
        return hub.Model.pretrained(self._name)

    def rebuilt(self, plan: Plan) -> nn.Module:
        assert plan.preprocessing is not None
        return hub.Model.blank(plan.preprocessing["model"])

    def stem(self, plan: Plan, preprocessing: Any, backbone: Any) -> nn.Module:
        assert plan.preprocessing is not None
        embedder = Embedder(backbone, preprocessing, plan.preprocessing["first_token"])
        width = len(preprocessing.slots) * backbone.model.config.hidden_size
        return SentenceStem.of(preprocessing=preprocessing, backbone=embedder, scaling=Scaling(width))

    def build(self, plan: Plan, preprocessing: Any, backbone: Any) -> Layers:
        width, settings = backbone.model.config.hidden_size, plan.architecture
        texts = [
            Embedding(width, settings["text_width"], settings["text_dropout"]) for _ in preprocessing.slots
        ]
        return layers_on(Inputs(preprocessing.table, settings, texts, [width] * len(texts)), plan)


class SentenceStem(Layers):
    preprocessing: Any

    def low_level(self, prepared: Tensor) -> Tensor:
        """What the OOD score reads: the other columns, and the embeddings."""
        table = self.preprocessing.table
        others, texts = prepared[:, : table.shape[0]], prepared[:, table.shape[0] :]
        return torch.cat([table.low_level(others), texts], 1) if table.shape[0] else texts


class Embedder(nn.Module):
    """Puts each text's embedding, of length 1, in the place of its tokens."""

    def __init__(self, language: hub.Model, stem: TextStem, first_token: bool) -> None:
        super().__init__()
        self.language, self.first_token = language, first_token
        self.slots = [stem.table.shape[0], *stem.slots]

    def forward(self, x: Tensor) -> Tensor:
        table, *texts = x.split(self.slots, 1)
        return torch.cat([table, *(self._by_length(text.long()) for text in texts)], 1)

    def _by_length(self, slots: Tensor) -> Tensor:
        """Texts of about one length go together, so that little time is spent on padding."""
        if is_exporting():
            return self._embedded(slots)
        lengths, order = (slots > 0).sum(1).clamp(min=1).sort(descending=True, stable=True)
        parts, start, each = [], 0, lengths.tolist()
        while start < len(slots):
            alike = sum(length > 0.7 * each[start] for length in each[start:])
            end = start + min(alike, _TOKENS_AT_ONCE // each[start])
            parts.append(self._embedded(slots[order[start:end], : each[start]]))
            start = end
        return torch.cat(parts)[order.argsort()]

    def _embedded(self, slots: Tensor) -> Tensor:
        mask = slots > 0
        padding = getattr(self.language.model.config, "pad_token_id", None) or 0
        hidden = self.language(input_ids=(slots - 1).where(mask, padding), attention_mask=mask.long())[0]
        hidden = hidden.where(mask[..., None], 0)
        return nn.functional.normalize(hidden[:, 0] if self.first_token else hidden.sum(1), dim=1)


class Scaling(nn.Module):
    """Centres the last `width` columns, and gives them a mean variance of 1."""

    centre: Tensor
    gain: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("gain", torch.ones(()))

    def fit(self, x: Tensor) -> None:
        variance, self.centre = torch.var_mean(x[:, -len(self.centre) :], 0, correction=0)
        self.gain = variance.mean().clamp(min=1e-8).rsqrt()

    def forward(self, x: Tensor) -> Tensor:
        others = x.shape[1] - len(self.centre)
        return torch.cat([x[:, :others], (x[:, others:] - self.centre) * self.gain], 1)


class Embedding(nn.Module):
    """A text's embedding [..., B, size], projected to [..., B, width] unless `width` is 0."""

    def __init__(self, size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.width, self.dropout = width or size, WindowDropout(dropout)
        self.vectors = nn.Parameter(torch.zeros(size, width)) if width else None

    def parameter_roles(self) -> Roles:
        return {Role.TEXT_VECTORS: self.parameters()}

    def forward(self, x: Tensor) -> Tensor:
        return (
            self.dropout(x) if self.vectors is None else self.dropout(x) @ self.vectors / x.shape[-1] ** 0.5
        )
