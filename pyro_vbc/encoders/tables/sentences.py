"""Text through a frozen language model. Its embeddings are computed once, and the tabular encoder follows."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.data.examples import Table
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.columns.text import cell_texts
from pyro_vbc.data.tables.columns.tokens import Tokens
from pyro_vbc.encoders import hub
from pyro_vbc.encoders.backbone_stem import BackboneStem, Through
from pyro_vbc.encoders.spec import Backbone
from pyro_vbc.encoders.tables.ngrams import (
    TEXT_NETWORK_DEFAULTS,
    TableAndTexts,
    TextStem,
    TextTable,
)
from pyro_vbc.encoders.tables.pooling import check_no_chat_template, pooling_of, text_rules
from pyro_vbc.encoders.tables.tabular import RATES, Tabular, WindowDropout, residual_mlp
from pyro_vbc.errors import InputError
from pyro_vbc.inference.encoder import Layers, Roles
from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.utils.devices import chunk_values, is_exporting

USUAL_TOKENS = 512
"""A model that takes more tokens gets room for twice the longest training text, if that is more."""
_VALUES_PER_TOKEN = 1024
"""About how many activations a language model holds at once for each token."""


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
        ({"columns": (0, 1)}, {"text_width": 0, "text_dropout": 0.5, "learning_rate": 0.008}),
    )

    @property
    def _name(self) -> str:
        return self.setting.removeprefix("text:").removeprefix("hf:")

    def download(self) -> None:
        """Puts all that a fit reads of the model into the cache. The weights are not loaded."""
        self.backbone_settings()
        text_rules(self._name)
        hub.load_part("AutoTokenizer", self._name)
        hub.download_weights(self._name)

    def read_text(self, table: Table, name: str) -> Column:
        architecture = hub.architecture(self._name, "input_ids")
        tokenizer = hub.load_part("AutoTokenizer", self._name)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"the tokenizer of {self._name!r} cannot be saved without its code: take another"
            )
        check_no_chat_template(self._name, tokenizer)
        rules = text_rules(self._name)
        backend = tokenizer.backend_tokenizer
        if rules.lower_case:
            from tokenizers import normalizers

            own_steps = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own_steps])
        length = _most_tokens(architecture, rules.max_tokens or tokenizer.model_max_length)
        if length > USUAL_TOKENS:
            longest = sorted(cell_texts(table, name)[1], key=len)[-20:]
            longest_count = max(len(backend.encode(rules.prompt + text)) for text in longest)
            length = min(length, max(USUAL_TOKENS, 2 * longest_count))
        keeps_end = tokenizer.truncation_side == "left"
        return Tokens(
            name, length=length, tokenizer=backend.to_str(), prompt=rules.prompt, keeps_end=keeps_end
        )

    def backbone_settings(self) -> dict[str, Any]:
        architecture = hub.architecture(self._name, "input_ids")
        return {
            "model": architecture,
            "revision": hub.revision_of(self._name),
            "pooling": pooling_of(self._name, architecture),
        }

    def backbone(self, download: bool) -> nn.Module:
        return hub.Model.pretrained(self._name)

    def backbone_for_loading(self, plan: Plan) -> nn.Module:
        assert plan.preprocessing is not None
        return hub.Model.untrained(plan.preprocessing["model"])

    def stem(self, preprocessing: Any, backbone: Backbone) -> nn.Module:
        assert backbone.settings is not None
        module: Any = backbone.module
        embedder = Embedder(module, preprocessing, backbone.settings["pooling"])
        width = len(preprocessing.slots) * module.model.config.hidden_size
        return SentenceStem.around(
            backbone, preprocessing=preprocessing, backbone=embedder, scaling=Scaling(width)
        )

    def build(self, plan: Plan, preprocessing: Any, backbone: Any) -> Layers:
        width = backbone.model.config.hidden_size
        settings = plan.architecture
        texts = [
            TextProjection(width, settings["text_width"], settings["text_dropout"])
            for _ in preprocessing.slots
        ]
        inputs = TableAndTexts(preprocessing.table, settings, texts, [width] * len(texts))
        return residual_mlp(inputs, plan)


def _most_tokens(architecture: dict[str, Any], stated: int) -> int:
    """The `stated` limit on a text's tokens, unless the model has fewer positions."""
    positions = architecture.get("max_position_embeddings") or architecture.get("n_positions") or -1
    if positions < 0:
        return stated
    # These models number their positions from 2.
    is_offset = any(family in architecture["model_type"] for family in ("roberta", "camembert", "mpnet"))
    return min(stated, positions - 2 if is_offset else positions)


class SentenceStem(BackboneStem):
    """A `TextStem`, then the language model, and then the scaling of its embeddings."""

    preprocessing: TextStem

    def _features(self, x: Tensor, through: Through) -> Tensor:
        """Each text is looked up by itself, whatever else its row holds."""

        def embed(slots: Tensor) -> Tensor:
            with self.precision(slots.device):
                return self.backbone.embed_by_length(slots)

        table, *texts = self.preprocessing(x).split(self.backbone.input_widths, 1)
        return torch.cat([table, *(through(embed, text.long()) for text in texts)], 1)

    def low_level(self, prepared: Tensor) -> Tensor:
        """What the OOD score reads: the other columns, and the embeddings."""
        table = self.preprocessing.table
        other_columns = prepared[:, : table.shape[0]]
        embeddings = prepared[:, table.shape[0] :]
        if not table.shape[0]:
            return embeddings
        return torch.cat([table.low_level(other_columns), embeddings], 1)


class Embedder(nn.Module):
    """Turns a text's tokens into its embedding, which has a norm of 1.

    A text's slots hold its tokens' ids plus 1, and then zeros.
    """

    def __init__(self, language: hub.Model, stem: TextStem, pooling: str) -> None:
        super().__init__()
        self.language = language
        self.pooling = pooling
        self.input_widths = [stem.table.shape[0], *stem.slots]

    def embed_by_length(self, slots: Tensor) -> Tensor:
        """Embeds texts in batches of like length.

        A text's padding depends on that text alone. So its rounding errors do not depend on the other texts.
        """
        if is_exporting():
            return self._embed(slots)
        lengths = _rounded_up((slots > 0).sum(1).clamp(min=1))
        tokens_at_once = chunk_values(slots.device) // _VALUES_PER_TOKEN
        batches: list[Tensor] = []
        for length in lengths.unique().tolist():
            alike = slots[lengths == length, :length]
            batches += map(self._embed, alike.split(max(1, tokens_at_once // length)))
        return torch.cat(batches)[lengths.argsort(stable=True).argsort()]

    def _embed(self, slots: Tensor) -> Tensor:
        """[B, tokens] -> [B, the model's hidden size]."""
        is_token = slots > 0
        padding_id = getattr(self.language.model.config, "pad_token_id", None) or 0
        input_ids = (slots - 1).where(is_token, padding_id)
        hidden = self.language(input_ids=input_ids, attention_mask=is_token.long())[0]
        return nn.functional.normalize(self._pooled(hidden.float(), is_token[..., None]), dim=1)

    def _pooled(self, hidden: Tensor, is_token: Tensor) -> Tensor:
        """[B, tokens, size] -> [B, size], up to a factor. `is_token` [B, tokens, 1] is False for padding."""
        if self.pooling == "max":
            return hidden.where(is_token, -1e9).amax(1).where(is_token[:, 0], 0)
        if self.pooling == "last":
            is_token = is_token & (is_token.long().cumsum(1) == is_token.long().sum(1, keepdim=True))
        hidden = hidden.where(is_token, 0)
        return hidden[:, 0] if self.pooling == "cls" else hidden.sum(1)


def _rounded_up(counts: Tensor) -> Tensor:
    """Rounds up by at most an eighth, so that long texts have few different lengths."""
    step = 2 ** (counts.log2().long() - 3).clamp(min=0)
    return (counts + step - 1) // step * step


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
