"""Text through a frozen language model. Its embeddings are computed once, and the tabular encoder follows."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.data.examples import Table
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.tokens import Tokens
from pyro_vbc.encoders import hub
from pyro_vbc.encoders.tables.ngrams import TEXT_NETWORK_DEFAULTS, TableAndTexts, TextStem, TextTable
from pyro_vbc.encoders.tables.pooling import pools_first_token
from pyro_vbc.encoders.tables.tabular import RATES, Tabular, WindowDropout, residual_mlp
from pyro_vbc.errors import InputError
from pyro_vbc.inference.encoder import Layers, Roles
from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.utils.devices import is_exporting

MOST_TOKENS = 256
_TOKENS_AT_ONCE = 4096
_SIMILAR_LENGTH = 0.7
"""Texts share a batch if they are longer than this share of its longest text."""


class Sentences(TextTable):
    """Its `setting` is "text:" followed by `Config.text_encoder`."""

    names = ("text:NAME",)
    auto = None
    costly_stem = True
    defaults = (
        *Tabular.defaults,
        *TEXT_NETWORK_DEFAULTS,
        # Beside other columns, the embedding's projection learns slowly and decays strongly, as the n-grams'
        # vectors do. Otherwise the network would memorise the texts before it learns those columns.
        ({}, {"text_width": 64, "text_dropout": 0.3, "rates": {Role.TEXT_VECTORS: (0.1, 300)} | RATES}),
        ({"columns": (0, 1)}, {"text_width": 0, "learning_rate": 0.008}),
    )

    @property
    def _name(self) -> str:
        return self.setting.removeprefix("text:").removeprefix("hf:")

    def read_text(self, table: Table, name: str) -> Column:
        architecture = hub.architecture(self._name, "input_ids")
        tokenizer = hub.load_part("AutoTokenizer", self._name)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"the tokenizer of {self._name!r} cannot be saved without its code: take another"
            )
        positions = architecture.get("max_position_embeddings", MOST_TOKENS + 2)
        length = min(MOST_TOKENS, tokenizer.model_max_length, positions - 2)  # RoBERTa reserves two
        return Tokens(name, length=length, tokenizer=tokenizer.backend_tokenizer.to_str())

    def backbone_settings(self) -> dict[str, Any]:
        return {
            "model": hub.architecture(self._name, "input_ids"),
            "first_token": pools_first_token(self._name),
        }

    def backbone(self, download: bool) -> nn.Module:
        return hub.Model.pretrained(self._name)

    def backbone_for_loading(self, plan: Plan) -> nn.Module:
        assert plan.preprocessing is not None
        return hub.Model.untrained(plan.preprocessing["model"])

    def stem(self, plan: Plan, preprocessing: Any, backbone: Any) -> nn.Module:
        assert plan.preprocessing is not None
        embedder = Embedder(backbone, preprocessing, plan.preprocessing["first_token"])
        width = len(preprocessing.slots) * backbone.model.config.hidden_size
        return SentenceStem.of(preprocessing=preprocessing, backbone=embedder, scaling=Scaling(width))

    def build(self, plan: Plan, preprocessing: Any, backbone: Any) -> Layers:
        width = backbone.model.config.hidden_size
        settings = plan.architecture
        texts = [
            TextProjection(width, settings["text_width"], settings["text_dropout"])
            for _ in preprocessing.slots
        ]
        inputs = TableAndTexts(preprocessing.table, settings, texts, [width] * len(texts))
        return residual_mlp(inputs, plan)


class SentenceStem(Layers):
    """A `TextStem`, then the language model, and then the scaling of its embeddings."""

    preprocessing: TextStem

    def low_level(self, prepared: Tensor) -> Tensor:
        """What the OOD score reads: the other columns, and the embeddings."""
        table = self.preprocessing.table
        other_columns = prepared[:, : table.shape[0]]
        embeddings = prepared[:, table.shape[0] :]
        if not table.shape[0]:
            return embeddings
        return torch.cat([table.low_level(other_columns), embeddings], 1)


class Embedder(nn.Module):
    """Replaces each text's tokens in a row by the text's embedding, which has a norm of 1.

    A text's slots hold its tokens' ids plus 1, and then zeros.
    """

    def __init__(self, language: hub.Model, stem: TextStem, first_token: bool) -> None:
        super().__init__()
        self.language = language
        self.first_token = first_token
        self.input_widths = [stem.table.shape[0], *stem.slots]

    def forward(self, x: Tensor) -> Tensor:
        table, *texts = x.split(self.input_widths, 1)
        embeddings = [self._embed_by_length(text.long()) for text in texts]
        return torch.cat([table, *embeddings], 1)

    def _embed_by_length(self, slots: Tensor) -> Tensor:
        """Embeds texts in batches of similar length, so that little time is spent on padding."""
        if is_exporting():
            return self._embed(slots)
        token_counts = (slots > 0).sum(1).clamp(min=1)
        sorted_counts, order = token_counts.sort(descending=True, stable=True)
        lengths = sorted_counts.tolist()
        batches = []
        start = 0
        while start < len(slots):
            longest = lengths[start]
            num_similar = sum(length > _SIMILAR_LENGTH * longest for length in lengths[start:])
            end = start + min(num_similar, _TOKENS_AT_ONCE // longest)
            batches.append(self._embed(slots[order[start:end], :longest]))
            start = end
        return torch.cat(batches)[order.argsort()]

    def _embed(self, slots: Tensor) -> Tensor:
        """[B, tokens] -> [B, the model's hidden size]."""
        is_token = slots > 0
        padding_id = getattr(self.language.model.config, "pad_token_id", None) or 0
        input_ids = (slots - 1).where(is_token, padding_id)
        hidden = self.language(input_ids=input_ids, attention_mask=is_token.long())[0]
        hidden = hidden.where(is_token[..., None], 0)
        # Once it is normalised, the sum of the tokens equals their mean.
        pooled = hidden[:, 0] if self.first_token else hidden.sum(1)
        return nn.functional.normalize(pooled, dim=1)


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
        start = x.shape[1] - len(self.centre)
        scaled = (x[:, start:] - self.centre) * self.gain
        return torch.cat([x[:, :start], scaled], 1)


class TextProjection(nn.Module):
    """A text's embedding [..., B, size], projected to [..., B, width] unless `width` is 0."""

    def __init__(self, size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.width = width or size
        self.dropout = WindowDropout(dropout)
        self.vectors = nn.Parameter(torch.zeros(size, width)) if width else None

    def parameter_roles(self) -> Roles:
        return {Role.TEXT_VECTORS: self.parameters()}

    def forward(self, x: Tensor) -> Tensor:
        x = self.dropout(x)
        if self.vectors is None:
            return x
        return x @ self.vectors / x.shape[-1] ** 0.5
