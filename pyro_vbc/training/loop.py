"""The training loop. It is handed step functions and does not know which method it trains."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from pyro_vbc.errors import TrainingDiverged
from pyro_vbc.settings.plan import Plan
from pyro_vbc.training import distributed
from pyro_vbc.training.batches import Batch
from pyro_vbc.training.checkpoint import Checkpoint
from pyro_vbc.training.ema import WeightAverage
from pyro_vbc.utils.devices import FASTEST_CONVOLUTIONS, derived_seed, seeded
from pyro_vbc.utils.tensor_files import copied_state, under

History = list[dict[str, float]]
Callback = Callable[[dict[str, float]], object]
Batches = Callable[[int, int], Iterable[Batch]]
"""A seed and the epoch's number -> one epoch of the arguments of `step`."""


class Trainable(Protocol):
    network: Any
    optimizer: torch.optim.Optimizer

    def step(self, prepared: Tensor, y: Tensor, rows: int, mixup_share: Tensor | None) -> float: ...


def train(
    learner: Trainable,
    batches: Batches,
    steps: int,
    plan: Plan,
    validate: Callable[[], dict[str, float]],
    seed: int,
    checkpoint: Checkpoint | None = None,
    progress: bool = False,
    callbacks: Sequence[Callback] = (),
) -> History:
    """Trains for the plan's epochs, of `steps` steps each, and returns what each epoch measured.

    `validate` gives "val_nll" if there are rows for it. Each epoch's randomness comes from the seed and the
    epoch's number alone, so a checkpoint needs no generator state to resume exactly.
    """
    network, average = learner.network, WeightAverage(learner.network, plan.averaged * plan.epochs * steps)
    history: History = []
    best: dict[str, Tensor] = {}
    if checkpoint and (saved := checkpoint.load()):
        tensors, history = saved
        best = _restore(tensors, learner)
        for name, value in under("average.", tensors).items():
            average.state[name].copy_(value)
    with tqdm(
        total=plan.epochs * steps,
        initial=len(history) * steps,
        disable=not progress,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        maxinterval=60,
        smoothing=0.05,
        bar_format="{percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}",
    ) as bar:
        for epoch in range(len(history), plan.epochs):
            if history and epoch - kept_epoch(history, plan) >= max(3, plan.patience * plan.epochs):
                bar.total = bar.n
                bar.set_postfix_str(f"{bar.postfix}; no longer improving")
                break
            network.train()
            loss = run_epoch(learner, batches, steps, plan, epoch, derived_seed(seed, epoch, 0), bar, average)
            network.eval()
            with average.applied():
                is_first = distributed.rank() == 0
                scores = validate() if is_first and _is_finite(network) else {"val_nll": math.nan}
                scores = distributed.from_first_rank(scores)
                _check_finite(sum(scores.values()), plan, epoch)
                history.append({"epoch": epoch + 1, "loss": loss, **scores})
                if plan.keep_best and kept_epoch(history, plan) == epoch + 1:
                    best = copied_state(network)
            if checkpoint and distributed.rank() == 0:
                means = {f"average.{name}": value.cpu().contiguous() for name, value in average.state.items()}
                checkpoint.save(_snapshot(learner, best) | means, history)
            for callback in callbacks:
                callback(dict(history[-1]))
            shown = "".join(f", {name.replace('_', ' ')} {value:.3f}" for name, value in scores.items())
            bar.set_postfix_str(f"epoch {epoch + 1}/{plan.epochs}{shown}", refresh=False)
    average.apply()
    if best:
        network.load_state_dict(best)
    network.eval()
    return history


def kept_epoch(history: History, plan: Plan) -> int:
    """The last epoch whose validation NLL, plus 0.02 nats, is within the tolerance of the lowest."""
    levels = [row.get("val_nll", 0.0) + 0.02 if plan.keep_best else 0.0 for row in history]
    return max(epoch for epoch, level in enumerate(levels, 1) if level <= min(levels) * (1 + plan.tolerance))


def run_epoch(
    learner: Trainable,
    batches: Batches,
    steps: int,
    plan: Plan,
    epoch: int,
    seed: int,
    bar: tqdm,
    average: WeightAverage | None = None,
) -> float:
    device, total = next(learner.network.parameters()).device, 0.0
    with seeded(derived_seed(seed, distributed.rank()), device), FASTEST_CONVOLUTIONS:
        for number, batch in enumerate(batches(seed, epoch)):
            rate = plan.rate((epoch + (number + 0.5) / steps) / plan.epochs)
            for group in learner.optimizer.param_groups:
                group["lr"] = rate * group["share"]
            try:
                total += learner.step(*batch)
            except (ValueError, RuntimeError):  # some distributions refuse what a NaN gradient has left
                _check_finite(0.0 if _is_finite(learner.network) else math.nan, plan, epoch)
                raise
            if average:
                average.update(epoch * steps + number + 1)
            # A rank that stopped alone would leave the others waiting, so ranks check once an epoch.
            if distributed.world_size() == 1:
                _check_finite(total, plan, epoch)
            bar.update()
    total = distributed.mean_over_ranks(total, device)
    _check_finite(total, plan, epoch)
    return total / steps


def _is_finite(network: torch.nn.Module) -> bool:
    return bool(torch.stack([tensor.isfinite().all() for tensor in network.state_dict().values()]).all())


def _check_finite(value: float, plan: Plan, epoch: int) -> None:
    if not math.isfinite(value):
        raise TrainingDiverged(
            f"the loss or its gradient stopped being finite in epoch {epoch + 1}: try a learning rate "
            f"below {plan.learning_rate:g}, and check any guide or prior of your own"
        )


def _snapshot(learner: Trainable, best: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = {f"now.{name}": value for name, value in copied_state(learner.network).items()}
    tensors |= {f"best.{name}": value for name, value in best.items()}
    for number, state in learner.optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{number}.{name}": value.cpu().contiguous() for name, value in state.items()}
    return tensors


def _restore(tensors: dict[str, Tensor], learner: Trainable) -> dict[str, Tensor]:
    learner.network.load_state_dict(under("now.", tensors))
    parameters = [parameter for group in learner.optimizer.param_groups for parameter in group["params"]]
    for number, parameter in enumerate(parameters):
        for name, value in under(f"optimizer.{number}.", tensors).items():
            # A fused optimizer needs its state in the parameter's own memory layout.
            like = torch.empty_like(
                parameter if value.shape == parameter.shape else value, device=parameter.device
            )
            learner.optimizer.state[parameter][name] = like.copy_(value)
    return under("best.", tensors)
