"""Probabilities for the same rows by each method, with the same number of draws where it draws."""

import copy
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from pyro.infer import Predictive
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import Jobs
from benchmarks.training import untuned
from pyro_vbc import VBClassifier

PLAIN_BATCH = 256
MEMBERS = 5
Forward = Callable[[Tensor], Tensor]


def prediction_jobs(model: VBClassifier, inputs: np.ndarray, slow: bool) -> Jobs:
    """With `slow`, also the methods that run the encoder once for each draw."""
    run, network = model._predictor, model.module_
    device, draws, head = run.device, run.config.num_draws, network.likelihood.get_submodule("head")
    rows = run.schema.encode(inputs)
    # The others are handed tensors that are normalised already. Ours starts from the raw array.
    fast_x = network.encoder.stem(rows.take(slice(None)).to(device))
    plain_x, chunk = fast_x.contiguous(), network.encoder.chunk_rows(fast_x.shape[1:], device)
    plain_body, fast_body = untuned(network.encoder.body).eval(), run.fast_encoder().body

    def over(x: Tensor, size: int, forward: Forward) -> Callable[[], Tensor]:
        return torch.no_grad()(lambda: torch.cat([forward(part).cpu() for part in x.split(size)]))

    def both(name: str, build: Callable[[nn.Module, Tensor], Forward]) -> Jobs:
        return {
            name: over(plain_x, PLAIN_BATCH, build(plain_body, plain_x)),
            f"{name}, tuned encoder": over(fast_x, chunk, build(fast_body, fast_x)),
        }

    def ensemble(body: nn.Module, _: Tensor) -> Forward:
        members = [nn.Sequential(copy.deepcopy(body), head) for _ in range(MEMBERS)]
        return lambda x: torch.stack([member(x).softmax(1) for member in members]).mean(0)

    def vbll(body: nn.Module, _: Tensor) -> Forward:
        layer = (
            import_module("vbll")
            .DiscClassification(run.plan.dim, len(model.classes_), 1e-4, "diagonal")
            .to(device)
        )
        return lambda x: layer.predictive(body(x), draws)

    def laplace(body: nn.Module, x: Tensor) -> Forward:
        net = untuned(nn.Sequential(body, head)).requires_grad_(True)  # its fit fails on channels-last
        approximation = import_module("laplace").Laplace(net, "classification", "last_layer", "kron")
        approximation.fit(DataLoader(TensorDataset(x[:64], torch.zeros(64, dtype=torch.long)), 32))
        if body is fast_body:
            net.to(memory_format=torch.channels_last)
        return lambda x: approximation(x, link_approx="probit")

    jobs = both("plain PyTorch, one pass", lambda body, _: lambda x: head(body(x)).softmax(1))
    jobs["pyro-vbc"] = lambda: model.predict_proba(inputs)
    jobs |= both("vbll", vbll) if find_spec("vbll") else {}
    jobs |= both("last-layer Laplace (probit)", laplace) if find_spec("laplace") else {}
    jobs |= both(f"ensemble of {MEMBERS}", ensemble)
    if slow:
        tutorial = copy.deepcopy(network)
        tutorial.encoder.stem, tutorial.encoder.body = nn.Identity(), plain_body
        predictive = Predictive(
            tutorial.model, guide=tutorial.guide, num_samples=draws, return_sites=["logits"]
        )
        jobs["tutorial Pyro"] = over(
            plain_x, PLAIN_BATCH, lambda x: predictive(x)["logits"].softmax(-1).mean(0)
        )

        def dropout(x: Tensor) -> Tensor:
            # Dropout on the input stands for dropout in the first layer: every draw repeats the whole pass.
            passes = (head(fast_body(nn.functional.dropout(x, 0.1))).softmax(1) for _ in range(draws))
            return torch.stack(list(passes)).mean(0)

        jobs["MC dropout, tuned encoder"] = over(fast_x, chunk, dropout)
    return jobs
