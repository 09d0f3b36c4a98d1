"""The likelihood of a set of labels, as the chain of "ADIOS: Architectures Deep In Output Space".

    p(y|x,z) = p(G1|z) · p(G2|G1,z) ···, with independent Bernoullis within a layer.

G1, G2 and so on are the layers, each a group of labels. Labels are floats [B, C] in the user's order, with
NaN for unknown. Only this file sees the chain's order, which lists the labels layer by layer.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.inference.base import Likelihood
from pyro_vbc.inference.distributions import softplus
from pyro_vbc.settings.plan import Role

Feed = Callable[[int, slice, Tensor], Tensor]
"""(a layer's number, its span in the chain's order, its logits) -> the values that later layers read."""

_RAMP_SLOPE = 20.0
"""A draw from fixed noise rises from 0 to 1 at this slope, per logit.

With a hard step, rounding errors could flip labels.
"""


class ObservedLayer(NamedTuple):
    """One layer of the chain, for rows whose labels are given. Each tensor is [..., the layer's labels]."""

    logits: Tensor
    labels: Tensor
    is_known: Tensor | bool
    weights: Tensor | None
    """A label has its class weight where it is on, and the weight 1 where it is off."""


class LabelChain(Likelihood):
    """A classifier chain over layers of labels. A layer's logits are linear in z and in the earlier labels.

    `layers` holds the labels' positions for each layer. In a `soft` chain, later layers read the earlier
    labels' probabilities in place of their values. `num_draws` is the most draws that a prediction can take.
    """

    plate_nesting = 1
    visible: Tensor | None
    """Which entries of `links` lead from an earlier layer to a later one. With None, all of them do."""
    order: Tensor
    """[C], the indices that put labels from the user's order into the chain's."""
    inverse: Tensor
    """[C], the indices that put them back."""
    noise: Tensor
    """[S, labels before the last layer], logistic noise that all rows share."""

    def __init__(self, dim: int, layers: list[list[int]], soft: bool, num_draws: int) -> None:
        order = torch.tensor([label for layer in layers for label in layer])
        super().__init__(dim, len(order))
        self.soft = soft
        boundaries = [0, *accumulate(map(len, layers))]
        self.spans = [slice(start, stop) for start, stop in pairwise(boundaries)]
        self.head = nn.Linear(dim, len(order))
        num_children = len(order) - self.spans[0].stop  # the labels after the first layer
        num_parents = self.spans[-1].start  # the labels before the last layer
        self.links = nn.Parameter(torch.zeros(num_children, num_parents))
        visible = None
        if len(layers) > 2:
            layer_starts = [span.start for span in self.spans[1:] for _ in range(span.start, span.stop)]
            visible = torch.arange(num_parents) < torch.tensor(layer_starts)[:, None]
        self.register_buffer("visible", visible, persistent=False)
        self.register_buffer("order", order, persistent=False)
        self.register_buffer("inverse", order.argsort(), persistent=False)
        # Stratified sampling: each label gets one draw from each of S equal strata.
        strata = torch.rand(num_draws, num_parents).argsort(0)
        uniform = (strata + torch.rand(strata.shape)) / num_draws
        self.register_buffer("noise", torch.logit(uniform, 1e-6))

    def parameter_roles(self) -> dict[Role, Iterable[Tensor]]:
        return {Role.LABEL_LINKS: [self.links]}

    def forward(self, z: Tensor, y: Tensor | None = None) -> Distribution:
        """Each label's Bernoulli, given z and the earlier layers' labels in y [..., C]."""
        return dist.Bernoulli(logits=self.logits(z, y))

    def logits_while_drawing(self, z: Tensor, draw: Callable[[int, Tensor], Tensor]) -> Tensor:
        """The calibrated logits [..., C]. `draw` gives a layer's labels, from its number and its logits."""

        def feed(number: int, span: slice, logits: Tensor) -> Tensor:
            labels = draw(number, logits)
            return self._soft_values(logits) if self.soft else labels

        return self._in_user_order(self._run_chain(z, feed, self.temperature))

    def observed_layers(self, z: Tensor, y: Tensor) -> Iterator[ObservedLayer]:
        """Each layer's part of the labels y. No layer waits for a draw, so all logits come at once."""
        given = y[..., self.order]
        has_unknown = bool(given.isnan().any())
        sizes = [span.stop - span.start for span in self.spans]
        layer_logits = (self._chain_logits(z, given) / self.temperature).split(sizes, -1)
        for span, logits in zip(self.spans, layer_logits, strict=True):
            labels = given[..., span]
            is_known: Tensor | bool = True
            if has_unknown:
                is_known = ~labels.isnan()
                labels = labels.nan_to_num()  # a masked NaN leaves the loss finite and the gradients NaN
            weights = None
            if self.class_weight is not None:
                weights = torch.where(labels > 0, self.class_weight[self.order[span]], 1.0)
            yield ObservedLayer(logits, labels, is_known, weights)

    def _chain_logits(self, z: Tensor, given: Tensor) -> Tensor:
        """The logits that score the given labels, in the chain's order and before the temperature."""
        if self.soft or given.isnan().any():

            def feed(number: int, span: slice, logits: Tensor) -> Tensor:
                if span == self.spans[-1]:  # nothing reads the last layer
                    return logits
                return self._values_to_feed(logits / self.temperature, given[..., span])

            return torch.cat(self._run_chain(z, feed, 1.0), -1)
        # With the true labels fed in, the whole chain is one masked matrix product.
        links = self.links if self.visible is None else self.links * self.visible
        from_z = nn.functional.linear(z, self.head.weight, self._bias())
        from_labels = given[..., : links.shape[1]] @ links.T
        return from_z + nn.functional.pad(from_labels, (self.spans[0].stop, 0))

    def _bias(self) -> Tensor:
        return self.head.bias + self.offset[self.order]

    def _run_chain(self, z: Tensor, feed: Feed, temperature: Tensor | float) -> list[Tensor]:
        """Each layer's logits [..., its labels]. `feed` gives the values that a layer passes down the chain.

        The chain is halved recursively, so that a few large matrix products apply most of the links.
        """
        spans = self.spans
        first_child = spans[0].stop  # the label that row 0 of `links` belongs to
        layer_logits: list[Tensor] = []

        def run_layers(first: int, end: int, logits: Tensor) -> list[Tensor]:
            """Runs the layers in range(first, end), and returns the values that they feed on.

            `logits` are those of these layers, and already include the links from all layers before `first`.
            """
            if end - first == 1:
                layer_logits.append(logits)
                return [feed(first, spans[first], logits)]
            middle = (first + end) // 2
            start = spans[first].start
            cut = spans[middle].start
            stop = spans[end - 1].stop
            parents = _concat_labels(run_layers(first, middle, logits[..., : cut - start]))
            links = self.links[cut - first_child : stop - first_child, start:cut] / temperature
            return [parents, *run_layers(middle, end, logits[..., cut - start :] + parents @ links.T)]

        weight = self.head.weight / temperature
        bias = self._bias() / temperature
        run_layers(0, len(spans), nn.functional.linear(z, weight, bias))
        return layer_logits

    def _values_to_feed(self, logits: Tensor, labels: Tensor) -> Tensor:
        """What later layers read of one layer, given its logits after the temperature.

        An unknown label is replaced by its predicted probability, without gradient.
        """
        if self.soft:
            return self._soft_values(logits)
        return torch.where(labels.isnan(), logits.detach().sigmoid(), labels)

    def _soft_values(self, logits: Tensor) -> Tensor:
        """What a soft chain feeds on: the probabilities, with the temperature undone."""
        return (logits * self.temperature).sigmoid()

    def _in_user_order(self, layers: list[Tensor]) -> Tensor:
        return torch.cat(layers, -1).index_select(-1, self.inverse)

    def start_from(self, y: Tensor, class_weight: Tensor | None = None) -> None:
        num_known = (~y.isnan()).sum(0)
        self.frequencies.copy_((y.nansum(0) + 0.5) / (num_known + 1))
        self.class_weight = class_weight
        self.head.bias.data.copy_(self.frequencies[self.order].logit())

    @torch.no_grad()
    def completed(self, y: Tensor, z: Tensor) -> Tensor:
        """The labels, with each unknown one replaced by its probability at z."""
        return torch.where(y.isnan(), self.logits(z, y).sigmoid(), y)

    def logits(self, z: Tensor, y: Tensor | None = None) -> Tensor:
        assert y is not None, "a later layer's logits depend on the earlier labels"
        return self._chain_logits(z, y[..., self.order]).index_select(-1, self.inverse)

    def log_prob(self, logits: Tensor, y: Tensor) -> Tensor:
        losses = softplus(logits * (1 - 2 * y.nan_to_num()))  # binary cross-entropy
        if y.isnan().any():
            losses = losses * ~y.isnan()
        return -losses.sum(-1)

    def marginal_log_prob(self, z: Tensor, y: Tensor) -> Tensor:
        if not y.isnan().any():
            return super().marginal_log_prob(z, y)
        feed = self._sampling_feed(y[..., self.order], len(z))
        layer_logits = self._run_chain(z, feed, self.temperature)
        return self.log_prob(self._in_user_order(layer_logits), y)

    def earlier_labels(self, z: Tensor, y: Tensor | None) -> dict[str, Tensor]:
        if self.soft or len(self.spans) == 1:
            return {}
        given = None if y is None else y[..., self.order]
        draw = self._sampling_feed(given, len(z))
        sites: dict[str, Tensor] = {}

        def feed(number: int, span: slice, logits: Tensor) -> Tensor:
            labels = draw(number, span, logits).expand(logits.shape)
            sites[f"y_{number}"] = labels
            return labels

        self._run_chain(z, feed, self.temperature)
        sites.popitem()  # nothing reads the last layer
        return sites

    def _sampling_feed(self, given: Tensor | None, num_draws: int) -> Feed:
        """A feed that passes on the given labels, and draws the others from the shared noise."""

        def feed(number: int, span: slice, logits: Tensor) -> Tensor:
            if span == self.spans[-1]:  # nothing reads the last layer
                return logits
            if self.soft:
                return self._soft_values(logits)
            labels = None if given is None else given[..., span]
            if labels is not None and not labels.isnan().any():
                return labels
            margins = logits - self.noise[:num_draws, None, span]
            drawn = margins.mul_(_RAMP_SLOPE).add_(0.5).clamp_(0, 1)
            return drawn if labels is None else torch.where(labels.isnan(), drawn, labels)

        return feed

    def probs(self, z: Tensor) -> Tensor:
        layer_logits = self._run_chain(z, self._sampling_feed(None, z.shape[0]), self.temperature)
        return self._in_user_order([logits.sigmoid().mean(0) for logits in layer_logits])

    def condition(self, z: Tensor, known: Tensor, uniform: Tensor) -> Tensor:
        """p(y_j | x, known labels), [B, C], from draws z [S, B, k] and `known` [B, C].

        It uses likelihood weighting. Unknown labels are drawn down the chain, and each draw is weighted by
        the probability that it gives the known labels. That is how evidence reaches z and the earlier layers.
        `uniform` [S, 1, labels before the last layer] is the noise of those draws.
        """
        given = known[..., self.order]
        drawn: list[Tensor] = []

        def feed(number: int, span: slice, logits: Tensor) -> Tensor:
            if self.soft:
                return self._soft_values(logits)
            if span == self.spans[-1]:  # nothing reads the last layer
                return logits
            labels = given[:, span]
            drawn.append(torch.where(labels.isnan(), uniform[..., span] < logits.sigmoid(), labels))
            return drawn[-1]

        layer_logits = self._run_chain(z, feed, self.temperature)
        log_evidence = [
            self.log_prob(logits, given[:, span])
            for logits, span in zip(layer_logits, self.spans, strict=True)
        ]
        log_evidence_so_far = torch.stack(log_evidence).cumsum(0)  # [layers, S, B]
        weights = log_evidence_so_far[-1].softmax(0).unsqueeze(-1)
        layer_probs = []
        for number, logits in enumerate(layer_logits):
            draw_probs = logits.sigmoid()
            probs = (weights * draw_probs).sum(0)
            if number < len(drawn):
                # Only the part of the weights that later layers cause depends on this layer's draws.
                # Counting the draws outright would give rare labels a probability of 0.
                weights_so_far = log_evidence_so_far[number].softmax(0).unsqueeze(-1)
                probs += ((weights - weights_so_far) * (drawn[number] - draw_probs)).sum(0)
            layer_probs.append(probs)
        return torch.where(known.isnan(), self._in_user_order(layer_probs).clamp(0, 1), known)

    def sampled_labels(self, sites: dict[str, Tensor]) -> Tensor:
        return self._in_user_order([sites[f"y_{number}"] for number in range(len(self.spans))]).bool()


def _concat_labels(layers: list[Tensor]) -> Tensor:
    """Joins layers along the label axis. Given labels have no axis of draws, so the other axes broadcast."""
    if len(layers) == 1:
        return layers[0]
    batch_shape = torch.broadcast_shapes(*(layer.shape[:-1] for layer in layers))
    return torch.cat([layer.expand(*batch_shape, -1) for layer in layers], -1)
