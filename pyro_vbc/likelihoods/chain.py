"""A set of labels a row, in the chained layers of "ADIOS: Architectures Deep In Output Space".

    p(y|x,z) = p(G1|z) · p(G2|G1,z) ···, with independent Bernoullis within a layer.

Labels are floats [B, C] in the user's order, with NaN for unknown. Only this file sees the chain's order.
"""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import accumulate, pairwise

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.inference.base import Likelihood
from pyro_vbc.settings.plan import Role

Feed = Callable[[int, slice, Tensor], Tensor]
"""(layer number, its place in the chain's order, its logits) -> the values that later layers read."""

_RAMP = 20.0
"""Steepness, in logits, of a draw made from fixed noise. A step would let rounding errors flip labels."""


class LabelChain(Likelihood):
    plate_nesting = 1
    visible: Tensor | None
    order: Tensor
    inverse: Tensor
    noise: Tensor

    def __init__(self, dim: int, layers: list[list[int]], soft: bool, num_draws: int) -> None:
        order = torch.tensor([label for layer in layers for label in layer])
        super().__init__(dim, len(order))
        self.soft = soft
        self.spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, layers))])]
        self.head = nn.Linear(dim, len(order))
        # A row for each label after the first layer, and a column for each label before the last.
        self.links = nn.Parameter(torch.zeros(len(order) - self.spans[0].stop, self.spans[-1].start))
        starts = torch.tensor([span.start for span in self.spans[1:] for _ in range(span.start, span.stop)])
        visible = torch.arange(self.spans[-1].start) < starts[:, None] if len(layers) > 2 else None
        self.register_buffer("visible", visible, persistent=False)
        self.register_buffer("order", order, persistent=False)
        self.register_buffer("inverse", order.argsort(), persistent=False)
        # Logistic noise that all rows share. Each label gets one draw from each of S equal strata.
        strata = torch.rand(num_draws, self.spans[-1].start).argsort(0)
        self.register_buffer("noise", torch.logit((strata + torch.rand(strata.shape)) / num_draws, 1e-6))

    def parameter_roles(self) -> dict[Role, list[Tensor]]:
        return {Role.LABEL_LINKS: [self.links]}

    def forward(self, z: Tensor, y: Tensor | None = None) -> Distribution:
        """Each label's Bernoulli, given z and the earlier layers' labels in y [..., C]."""
        return dist.Bernoulli(logits=self.logits(z, y))

    def sample(self, z: Tensor, y: Tensor | None = None) -> None:
        """One site for each layer, in a label plate of its own.

        z is [S, B, 1, k] and y is [B, 1, C]: the axis of size 1 is the label plates'.
        """
        z = z.squeeze(-2)
        if y is None:

            def draw(number: int, span: slice, logits: Tensor) -> Tensor:
                return self._fed(logits, self._layer_site(number, logits))

            layers = self._walk(z, draw, self.temperature)
            pyro.deterministic("logits", self._in_user_order(layers).unsqueeze(-2), event_dim=1)
            return
        # No layer waits for a draw from the one before, so all logits can be computed at once.
        given = y.squeeze(-2)[..., self.order]
        sizes = [span.stop - span.start for span in self.spans]
        logits = (self._chain_logits(z, given) / self.temperature).split(sizes, -1)
        for number, labels in enumerate(given.split(sizes, -1)):
            self._layer_site(number, logits[number], labels)

    def _layer_site(self, number: int, logits: Tensor, given: Tensor | None = None) -> Tensor:
        with ExitStack() as handlers:
            handlers.enter_context(
                pyro.plate(f"labels_{number}", logits.shape[-1], dim=-1, device=logits.device)
            )
            if given is not None and self._has_unknown(given):
                handlers.enter_context(poutine.mask(mask=~given.isnan()))
                given = given.nan_to_num()  # a masked NaN leaves the loss finite and the gradients NaN
            if given is not None and self.class_weight is not None:
                handlers.enter_context(poutine.scale(scale=self._weights(given, self.spans[number])))
            return pyro.sample(f"y_{number}", dist.Bernoulli(logits=logits), obs=given)

    def _chain_logits(self, z: Tensor, given: Tensor) -> Tensor:
        """The logits that score the given labels, in the chain's order and before the temperature."""
        if self.soft or self._has_unknown(given):

            def feed(number: int, span: slice, logits: Tensor) -> Tensor:
                last = span == self.spans[-1]
                return logits if last else self._fed(logits / self.temperature, given[..., span])

            return torch.cat(self._walk(z, feed, 1.0), -1)
        # With the true labels fed in, the whole chain is one masked matrix product.
        links = self.links if self.visible is None else self.links * self.visible
        return nn.functional.linear(z, self.head.weight, self._bias()) + nn.functional.pad(
            given[..., : links.shape[1]] @ links.T, (self.spans[0].stop, 0)
        )

    def _bias(self) -> Tensor:
        return self.head.bias + self.offset[self.order]

    def _walk(self, z: Tensor, feed: Feed, temperature: Tensor | float) -> list[Tensor]:
        """Each layer's logits, [..., its labels], as `feed` passes its values down the chain.

        The chain is halved again and again, so that most links are crossed in a few large products.
        """
        spans, offset = self.spans, self.spans[0].stop
        logits: list[Tensor] = []

        def descend(first: int, last: int, so_far: Tensor) -> list[Tensor]:
            if last - first == 1:
                logits.append(so_far)
                return [feed(first, spans[first], so_far)]
            middle = (first + last) // 2
            start, cut, stop = spans[first].start, spans[middle].start, spans[last - 1].stop
            fed = descend(first, middle, so_far[..., : cut - start])
            lead = torch.broadcast_shapes(*(values.shape[:-1] for values in fed)) if len(fed) > 1 else None
            fed = fed if lead is None else [torch.cat([values.expand(*lead, -1) for values in fed], -1)]
            links = self.links[cut - offset : stop - offset, start:cut] / temperature
            return fed + descend(middle, last, so_far[..., cut - start :] + fed[0] @ links.T)

        weight, bias = self.head.weight / temperature, self._bias() / temperature
        descend(0, len(spans), nn.functional.linear(z, weight, bias))
        return logits

    def _fed(self, logits: Tensor, labels: Tensor) -> Tensor:
        """What later layers read. An unknown label is its predicted probability, without gradient."""
        if self.soft:
            return (logits * self.temperature).sigmoid()
        return (
            torch.where(labels.isnan(), logits.detach().sigmoid(), labels)
            if self._has_unknown(labels)
            else labels
        )

    def _has_unknown(self, labels: Tensor) -> bool:
        return bool(labels.isnan().any()) if self.has_unknowns is None else self.has_unknowns

    def _weights(self, observed: Tensor, span: slice) -> Tensor:
        assert self.class_weight is not None
        return torch.where(observed > 0, self.class_weight[self.order[span]], 1.0)

    def _in_user_order(self, layers: list[Tensor]) -> Tensor:
        return torch.cat(layers, -1).index_select(-1, self.inverse)

    def start_from(self, y: Tensor, class_weight: Tensor | None = None) -> None:
        self.frequencies.copy_((y.nansum(0) + 0.5) / ((~y.isnan()).sum(0) + 1))
        self.class_weight = class_weight
        self.head.bias.data.copy_(self.frequencies[self.order].logit())

    def complete(self, y: Tensor, embedding: Callable[[], Tensor]) -> Tensor:
        if not self._has_unknown(y):
            return y
        with torch.no_grad():
            return torch.where(y.isnan(), self.logits(embedding(), y).sigmoid(), y)

    def logits(self, z: Tensor, y: Tensor | None = None) -> Tensor:
        assert y is not None, "a later layer's logits depend on the earlier labels"
        return self._chain_logits(z, y[..., self.order]).index_select(-1, self.inverse)

    def log_prob(self, logits: Tensor, y: Tensor) -> Tensor:
        losses = nn.functional.softplus(logits * (1 - 2 * y.nan_to_num()))
        return -(losses * ~y.isnan()).sum(-1) if y.isnan().any() else -losses.sum(-1)

    def marginal_log_prob(self, z: Tensor, y: Tensor) -> Tensor:
        if not y.isnan().any():
            return super().marginal_log_prob(z, y)
        layers = self._walk(z, self._drawing(y[..., self.order], len(z)), self.temperature)
        return self.log_prob(self._in_user_order(layers), y)

    def earlier_labels(self, z: Tensor, y: Tensor | None) -> dict[str, Tensor]:
        draw, sites = self._drawing(None if y is None else y[..., self.order], len(z)), {}

        def feed(number: int, span: slice, logits: Tensor) -> Tensor:
            sites[f"y_{number}"] = draw(number, span, logits).expand(logits.shape)
            return sites[f"y_{number}"]

        if not self.soft and len(self.spans) > 1:
            self._walk(z, feed, self.temperature)
            sites.popitem()
        return sites

    def _drawing(self, given: Tensor | None, num_draws: int) -> Feed:
        """Feeds on the given labels, and draws the others from the shared noise."""

        def feed(number: int, span: slice, logits: Tensor) -> Tensor:
            if span == self.spans[-1]:
                return logits
            if self.soft:
                return self._fed(logits, logits)
            if given is not None and not given[..., span].isnan().any():
                return given[..., span]
            drawn = (logits - self.noise[:num_draws, None, span]).mul_(_RAMP).add_(0.5).clamp_(0, 1)
            return drawn if given is None else torch.where(given[..., span].isnan(), drawn, given[..., span])

        return feed

    def probs(self, z: Tensor) -> Tensor:
        layers = self._walk(z, self._drawing(None, z.shape[0]), self.temperature)
        return self._in_user_order([layer.sigmoid().mean(0) for layer in layers])

    def condition(self, z: Tensor, known: Tensor, uniform: Tensor) -> Tensor:
        """p(y_j | x, known labels), [B, C], from draws z [S, B, k].

        Likelihood weighting: unknown labels are drawn down the chain, and each draw is weighted by the
        probability that it gives the known ones. That is how evidence reaches z and the earlier layers.
        `uniform` [S, 1, labels before the last layer] is the noise of those draws.
        """
        given = known[..., self.order]
        drawn: list[Tensor] = []

        def feed(number: int, span: slice, logits: Tensor) -> Tensor:
            if self.soft or span == self.spans[-1]:
                return self._fed(logits, logits) if self.soft else logits
            drawn.append(
                torch.where(given[:, span].isnan(), uniform[..., span] < logits.sigmoid(), given[:, span])
            )
            return drawn[-1]

        layers = self._walk(z, feed, self.temperature)
        evidence = torch.stack(
            [self.log_prob(g, given[:, s]) for g, s in zip(layers, self.spans, strict=True)]
        )
        totals = evidence.cumsum(0)
        weights = totals[-1].softmax(0).unsqueeze(-1)
        probs = []
        for number, layer in enumerate(layers):
            p = layer.sigmoid()
            probs.append((weights * p).sum(0))
            if number < len(drawn):
                # The part of the weights that later layers cause is the only one that depends on this
                # layer's draws. Counting the draws outright would give rare labels a probability of 0.
                so_far = totals[number].softmax(0).unsqueeze(-1)
                probs[-1] += ((weights - so_far) * (drawn[number] - p)).sum(0)
        return torch.where(known.isnan(), self._in_user_order(probs).clamp(0, 1), known)

    def sampled_labels(self, sites: dict[str, Tensor]) -> Tensor:
        return self._in_user_order([sites[f"y_{number}"] for number in range(len(self.spans))]).bool()
