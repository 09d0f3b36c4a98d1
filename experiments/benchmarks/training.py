"""One training epoch by each method. Every contender starts from a copy of our encoder."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from tqdm import tqdm

from benchmarks.timing import Jobs
from pyro_vbc.data.targets import Targets
from pyro_vbc.fit.prepare import Prepared
from pyro_vbc.training import loop
from pyro_vbc.training.compiling import compiled
from pyro_vbc.training.optimizers import make_optimizer
from pyro_vbc.training.train import training_step
from pyro_vbc.utils.devices import autocast


def untuned(body: nn.Module) -> nn.Module:
    return copy.deepcopy(body).to(memory_format=torch.contiguous_format)


class Augmented(Dataset[tuple[Tensor, Tensor]]):
    """Images as torchvision's tutorials load them: one at a time, through Pillow."""

    def __init__(self, images: np.ndarray, y: Tensor) -> None:
        self.images, self.y = images, y
        steps = [transforms.ToPILImage(), transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.images[row]), self.y[row]


def training_jobs(prepared: Prepared) -> Jobs:
    engine, encoded, labels = prepared.engine, prepared.data.rows, prepared.data.y
    network, plan, device = engine.network, engine.plan, engine.device
    dim, classes, size = plan.dim, network.likelihood.num_classes, plan.batch_size
    sgd, data = plan.optimizer == "sgd", encoded.fetch(slice(None))
    ours, epoch_of, steps = training_step(engine, prepared.data, plan)

    def plain_batches() -> Iterable[tuple[Tensor, Tensor]]:
        if data.ndim == 4:
            batches: Iterable[tuple[Tensor, Tensor]] = DataLoader(Augmented(data, labels), size, shuffle=True)
        else:
            batches = (
                (torch.from_numpy(data)[rows], labels[rows]) for rows in torch.randperm(len(data)).split(size)
            )
        return ((x.to(device), y.to(device)) for x, y in batches)

    def plain(head: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], None]:
        net = nn.Sequential(untuned(network.encoder.body), head).to(device)
        optimizer = (
            torch.optim.SGD(net.parameters(), 0.01, 0.9, weight_decay=5e-4)
            if sgd
            else torch.optim.AdamW(net.parameters())
        )

        def epoch() -> None:
            for x, y in plain_batches():
                optimizer.zero_grad()
                loss(net(x), y).backward()
                optimizer.step()

        return epoch

    def through_our_loop(learner: loop.Trainable) -> Callable[[], float]:
        return lambda: loop.run_epoch(
            learner, epoch_of, steps, replace(plan, learning_rate=1e-3), 0, 0, tqdm(disable=True)
        )

    def tuned(head: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], float]:
        net = nn.Sequential(copy.deepcopy(network.encoder.body), head).to(device)
        body = compiled(net[0], next(iter(epoch_of(0, 0)))[0], plan.bfloat16) if plan.compile else net[0]
        optimizer = make_optimizer(plan, net)

        def step(x: Tensor, targets: Targets, rows: int) -> float:
            with autocast(device, plan.bfloat16):
                features = body(x)
            (value := loss(head(features.float()), targets.y)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return value.item()

        return through_our_loop(SimpleNamespace(network=net, optimizer=optimizer, step=step))

    def tutorial(vectorised: bool) -> Callable[[], None]:
        net, name = copy.deepcopy(network), f"net{vectorised}"
        net.encoder.stem, net.encoder.body = nn.Identity(), untuned(net.encoder.body)

        def guide(x: Tensor, y: Tensor) -> None:
            pyro.module(name, net)
            net.guide(x, y)

        optimizer = pyro.optim.SGD({"lr": 1e-5, "momentum": 0.9}) if sgd else pyro.optim.AdamW({})
        elbo = Trace_ELBO(10, max_plate_nesting=1, vectorize_particles=vectorised)
        svi = SVI(net.model, guide, optimizer, elbo)

        def epoch() -> None:
            for x, y in plain_batches():
                svi.step(x, y)

        return epoch

    jobs: Jobs = {
        "plain PyTorch, cross-entropy": plain(nn.Linear(dim, classes), nn.functional.cross_entropy),
        "the same with all our tuning (the limit)": tuned(
            nn.Linear(dim, classes), nn.functional.cross_entropy
        ),
        "pyro-vbc": through_our_loop(ours),
        "tutorial Pyro": tutorial(vectorised=False),
        "tutorial Pyro, particles vectorised": tutorial(vectorised=True),
    }
    if find_spec("vbll"):
        for name, build in (("vbll", plain), ("vbll, tuned encoder", tuned)):
            head = import_module("vbll").DiscClassification(dim, classes, 1 / len(data), "diagonal")
            jobs[name] = build(head, lambda out, y: out.train_loss_fn(y))  # type: ignore[attr-defined]
    return jobs
