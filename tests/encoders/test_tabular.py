import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from pyro_vbc import VBClassifier
from pyro_vbc.encoders.tables.quantiles import SPAN, RobustStem
from pyro_vbc.encoders.tables.tabular import HiddenLayer, WindowDropout
from pyro_vbc.inference.ensemble import MemberLinear
from pyro_vbc.training.ema import WeightAverage
from pyro_vbc.training.muon import Muon, orthogonalised


def stem_for(x, flagged=(), levels=()):
    stem = RobustStem(x.shape[1] - len(levels), list(flagged), list(levels))
    stem.fit(x)
    return stem


@pytest.mark.parametrize("seed", range(4))
def test_ranks_and_scales_equal_scipys(seed):
    x = torch.tensor(np.random.default_rng(seed).lognormal(seed, 1, (2000, 2))).float()
    ranks, clipped = stem_for(x)(x).split(2, 1)
    np.testing.assert_allclose(ranks / SPAN + 0.5, stats.rankdata(x, axis=0) / 2000, atol=1 / 63)
    scaled = (x.numpy() - np.median(x, 0)) / stats.iqr(x, axis=0)
    np.testing.assert_allclose(clipped, scaled / np.sqrt(1 + scaled**2 / 9), atol=1e-4)


@pytest.mark.parametrize("zeros", [0.0, 0.9])
def test_a_sentinel_barely_moves_the_other_rows(zeros):
    x = torch.randn(3000, 1) * (torch.rand(3000, 1) >= zeros)
    spoilt = torch.cat([x, torch.full((15, 1), 999_999.0)])
    torch.testing.assert_close(stem_for(spoilt)(x), stem_for(x)(x), atol=0.2, rtol=0)
    assert stem_for(spoilt)(torch.tensor([[3e38], [-3e38]])).abs().max() <= 3.001


def test_empty_cells_constants_and_categories():
    nan = float("nan")
    x = torch.tensor([[1.0, 5, 0, 70], [nan, 5, 1, nan], [3, 5, nan, 0], [2, 5, 1, 99]])
    stem = stem_for(x, [0], [2, 100])
    found = stem(x)
    assert found.isfinite().all() and found[1, 0] == found[1, 2] == 0 and not found[:, [1, 3]].any()
    assert (found[:, 4:7] + stem.rates).tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert found[:, 7].tolist() == [71, 0, 1, 100]


@pytest.mark.parametrize("members", [1, 3])
def test_thousands_of_categories_are_learnt_from_one_code_a_row(members):
    rng = np.random.default_rng(0)
    shop, town = rng.integers(1500, size=9000), rng.integers(80, size=9000)
    x = pd.DataFrame({"town": [f"t{i}" for i in town], "shop": [f"s{i}" for i in shop]})
    y = rng.integers(2, size=1500)[shop]
    model = VBClassifier(members=members, epochs=5).fit(x[:8000], y[:8000])
    assert model.module_.encoder.stem.shape == (2,) and model.score(x[8000:], y[8000:]) > 0.9


def test_window_dropout_drops_its_share_anew_each_time_and_keeps_the_mean():
    dropout, x = WindowDropout(0.2), torch.ones(50, 400)
    first, second = dropout(x), dropout(x)
    assert (first == 0).float().mean() == pytest.approx(0.2, abs=0.01) and first.mean() == pytest.approx(
        1, abs=0.015
    )
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.04, abs=0.01)
    assert dropout.eval()(x) is x


def test_the_average_is_the_plain_mean_at_first_and_exponential_later():
    layer = torch.nn.Linear(1, 1, bias=False)
    average = WeightAverage(layer, 3)
    for step, value in enumerate([3.0, 6, 9, 12], 1):
        layer.weight.data.fill_(value)
        average.update(step)
    with average.applied():
        assert layer.weight.item() == pytest.approx(6 * 2 / 3 + 12 / 3)
    assert layer.weight.item() == 12


@pytest.mark.parametrize(
    ("columns", "settings", "encoder"),
    [(5, {}, "tabular"), (300, {}, "mlp"), (5, {"standardize": False}, "mlp")],
)
def test_every_table_gets_members_by_default(columns, settings, encoder):
    x = np.random.default_rng(0).normal(size=(40, columns))
    plan = VBClassifier(epochs=1, **settings).fit(x, np.arange(40) % 2)._predictor.plan
    assert plan.encoder == encoder and plan.members > 1


def test_a_table_that_falls_to_the_mlp_keeps_that_encoders_number_of_categories():
    x = pd.DataFrame({"shop": [f"s{i % 700}" for i in range(2100)], "size": np.arange(2100) / 7})
    for standardize, levels in ((True, 700), (False, 500)):
        model = VBClassifier(standardize=standardize, epochs=1, members=2).fit(x, np.arange(2100) % 2)
        assert model._predictor.schema.layout[2] == [levels]


@pytest.mark.parametrize("shape", [(3, 8, 20), (20, 8)])
def test_muon_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrices = torch.randn(shape) * torch.logspace(0, -0.5, shape[-1])
    u, before, v = torch.linalg.svd(matrices, full_matrices=False)
    inner = u.mT @ orthogonalised(matrices) @ v.mT
    after = inner.diagonal(0, -2, -1)
    torch.testing.assert_close(inner, after.diag_embed(), atol=1e-4, rtol=0)
    assert 0.6 < after.min() < after.max() < 1.25 and (before[..., 0] / before[..., -1]).min() > 2.5


def test_a_dead_units_momentum_ends_at_zero_and_not_at_a_subnormal_number():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer = Muon([{"params": [weight], "muon": True}])
    for step in range(1100):
        weight.grad = torch.tensor([[1.0, 1.0], [step == 0, step == 0]])
        optimizer.step()
    momentum = optimizer.state[weight]["momentum"]
    assert momentum[0].tolist() == pytest.approx([1, 1]) and momentum[1].tolist() == [0, 0]


def test_members_train_alike_with_their_rows_first_or_last_in_memory():
    layer = HiddenLayer(6, 6, dropout=0.0, residual=True)
    layer.linear = MemberLinear([torch.nn.Linear(6, 6) for _ in range(3)])
    rows_first = torch.randn(3, 10, 6)
    found = []
    for x in (rows_first, rows_first.mT.contiguous().mT):
        output = layer(x.requires_grad_())
        assert output.stride() == x.stride()
        found.append([output, *torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*found)
