"""The training loop. It is handed step functions and does not know which method it trains."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from pyro_vbc.data.targets import Targets
from pyro_vbc.errors import TrainingDiverged
from pyro_vbc.settings.plan import Plan
from pyro_vbc.training import distributed
from pyro_vbc.training.batches import Batch
from pyro_vbc.training.checkpoint import Checkpoint
from pyro_vbc.training.ema import WeightAverage
from pyro_vbc.utils.devices import FASTEST_CONVOLUTIONS, derived_seed, keep_freed_memory, seeded
from pyro_vbc.utils.tensor_files import under
from pyro_vbc.utils.threads import threads_for

History = list[dict[str, float]]
Callback = Callable[[dict[str, float]], object]
Batches = Callable[[int, int], Iterable[Batch]]
"""A seed and the epoch's number -> one epoch of the arguments of `step`."""
_STEADY_RISES = 5
"""Chosen on validation rows. Chance alone often makes a small NLL rise three times in a row."""


class Trainable(Protocol):
    """What the loop trains. `step` trains on one `Batch`, and returns its mean loss."""

    network: Any
    optimizer: torch.optim.Optimizer

    def step(self, prepared: Tensor, targets: Targets, rows: int) -> float: ...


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
    work: float = math.inf,
) -> History:
    """Trains for the plan's epochs, of `steps` steps each, and returns what each epoch measured.

    `validate` gives "val_nll" if there are rows for it. Each epoch's randomness comes from the seed and the
    epoch's number alone, so a checkpoint needs no generator state to resume exactly.
    `work` is a step's multiply-adds. Each epoch chooses its threads by it, and by the cores then free.
    """
    keep_freed_memory()
    network = learner.network
    average = WeightAverage(network, plan.averaged * plan.epochs * steps)
    history: History = []
    best: dict[str, Tensor] = {}
    saved = checkpoint.load() if checkpoint else None
    if saved:
        tensors, history = saved
        best = _restore(tensors, learner, average)
    with _progress_bar(plan.epochs * steps, len(history) * steps, progress) as bar:
        for epoch in range(len(history), plan.epochs):
            if _stopped_improving(history, plan):
                bar.total = bar.n
                bar.set_postfix_str(f"{bar.postfix}; no longer improving")
                break
            network.train()
            epoch_seed = derived_seed(seed, epoch, 0)
            # Other threads would make torch compile the network again.
            with nullcontext() if plan.compile else threads_for(work):
                loss = run_epoch(learner, batches, steps, plan, epoch, epoch_seed, bar, average)
            network.eval()
            with average.applied():
                scores = _validate_on_first_rank(network, validate)
                if not math.isfinite(sum(scores.values())):
                    raise _diverged(plan, epoch)
                history.append({"epoch": epoch + 1, "loss": loss, **scores})
                if plan.keep_best and kept_epoch(history, plan) == epoch + 1:
                    best = _copy_of_trained(network)
            if checkpoint and distributed.rank() == 0:
                checkpoint.save(_snapshot(learner, best, average), history)
            for callback in callbacks:
                callback(dict(history[-1]))
            shown = "".join(f", {name.replace('_', ' ')} {value:.3f}" for name, value in scores.items())
            bar.set_postfix_str(f"epoch {epoch + 1}/{plan.epochs}{shown}", refresh=False)
    average.apply()
    if best:
        _load_trained(network, best)
    network.eval()
    return history


def kept_epoch(history: History, plan: Plan) -> int:
    """The epoch whose weights are kept, counted from 1. Without `keep_best`, that is the last epoch.

    Otherwise it is the last epoch whose validation NLL is within the plan's relative tolerance of the lowest.
    Every NLL first has 0.02 nats added, so that differences near 0 do not count.
    """
    nlls = [row.get("val_nll", 0.0) + 0.02 if plan.keep_best else 0.0 for row in history]
    limit = min(nlls) * (1 + plan.tolerance)
    return max(epoch for epoch, nll in enumerate(nlls, 1) if nll <= limit)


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
    """Trains for one epoch, and returns the mean loss of its steps."""
    device = next(learner.network.parameters()).device
    total_loss = 0.0
    with seeded(derived_seed(seed, distributed.rank()), device), FASTEST_CONVOLUTIONS:
        for step, batch in enumerate(batches(seed, epoch)):
            rate = plan.rate((epoch + (step + 0.5) / steps) / plan.epochs)
            for group in learner.optimizer.param_groups:
                group["lr"] = rate * group["share"]
            try:
                total_loss += learner.step(*batch)
            except (ValueError, RuntimeError) as error:
                # Some distributions refuse the weights that a NaN gradient has left.
                if not _is_finite(learner.network):
                    raise _diverged(plan, epoch) from error
                raise
            if average:
                average.update(epoch * steps + step + 1)
            # A rank that stopped alone would leave the others waiting, so ranks check once an epoch.
            if distributed.world_size() == 1 and not math.isfinite(total_loss):
                raise _diverged(plan, epoch)
            bar.update()
    total_loss = distributed.mean_over_ranks(total_loss, device)
    if not math.isfinite(total_loss):
        raise _diverged(plan, epoch)
    return total_loss / steps


def _progress_bar(total_steps: int, steps_done: int, is_shown: bool) -> tqdm:
    return tqdm(
        total=total_steps,
        initial=steps_done,
        disable=not is_shown,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        maxinterval=60,
        smoothing=0.05,
        bar_format="{percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}",
    )


def _stopped_improving(history: History, plan: Plan) -> bool:
    """A noisy NLL gets the plan's whole patience. One that rises steadily is overfitting, and gets none."""
    if not history or plan.patience >= 1:
        return False
    waited = len(history) - kept_epoch(history, plan)
    nlls = [row.get("val_nll", 0.0) for row in history[-_STEADY_RISES - 1 :]]
    rises = sum(earlier < later for earlier, later in pairwise(nlls))
    return waited >= max(3, plan.patience * plan.epochs) or (waited > 0 and rises == _STEADY_RISES)


def _validate_on_first_rank(
    network: torch.nn.Module, validate: Callable[[], dict[str, float]]
) -> dict[str, float]:
    """Every rank gets the scores. The NLL is NaN if a weight is not finite."""
    can_validate = distributed.rank() == 0 and _is_finite(network)
    scores = validate() if can_validate else {"val_nll": math.nan}
    return distributed.from_first_rank(scores)


def _is_finite(network: torch.nn.Module) -> bool:
    return bool(torch.stack([tensor.isfinite().all() for tensor in _trained(network).values()]).all())


def _trained(network: torch.nn.Module) -> dict[str, Tensor]:
    """The state that training can change. The encoder's stem, which holds any frozen backbone, is fixed."""
    state = network.state_dict()
    return {name: value for name, value in state.items() if not name.startswith("encoder.stem.")}


def _copy_of_trained(network: torch.nn.Module) -> dict[str, Tensor]:
    return {name: value.cpu().contiguous().clone() for name, value in _trained(network).items()}


def _load_trained(network: torch.nn.Module, state: dict[str, Tensor]) -> None:
    whole = network.state_dict()
    whole.update(state)
    network.load_state_dict(whole)


def _diverged(plan: Plan, epoch: int) -> TrainingDiverged:
    return TrainingDiverged(
        f"the loss or its gradient stopped being finite in epoch {epoch + 1}: try a learning rate "
        f"below {plan.learning_rate:g}, and check any guide or prior of your own"
    )


def _snapshot(learner: Trainable, best: dict[str, Tensor], average: WeightAverage) -> dict[str, Tensor]:
    """The tensors of a checkpoint: the current, best and averaged weights, and the optimizer's state."""
    tensors = {f"now.{name}": value for name, value in _copy_of_trained(learner.network).items()}
    tensors |= {f"best.{name}": value for name, value in best.items()}
    for index, state in learner.optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{index}.{name}": value.cpu().contiguous() for name, value in state.items()}
    tensors |= {f"average.{name}": value.cpu().contiguous() for name, value in average.state.items()}
    return tensors


def _restore(tensors: dict[str, Tensor], learner: Trainable, average: WeightAverage) -> dict[str, Tensor]:
    """Loads a snapshot into the learner and the average. Returns the best weights so far."""
    _load_trained(learner.network, under("now.", tensors))
    parameters = [parameter for group in learner.optimizer.param_groups for parameter in group["params"]]
    for index, parameter in enumerate(parameters):
        for name, value in under(f"optimizer.{index}.", tensors).items():
            # A fused optimizer needs its state in the parameter's own memory layout.
            template = parameter if value.shape == parameter.shape else value
            state = torch.empty_like(template, device=parameter.device)
            learner.optimizer.state[parameter][name] = state.copy_(value)
    for name, value in under("average.", tensors).items():
        average.state[name].copy_(value)
    return under("best.", tensors)
