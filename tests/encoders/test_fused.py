import math

import pytest
import torch
from torch import nn

from pyro_vbc.encoders.tables.quantiles import SPAN, RobustStem
from pyro_vbc.encoders.tables.tabular import Embeddings, HiddenLayer, ResidualMLP, WindowDropout
from pyro_vbc.inference.ensemble import stack_members

MEMBERS, ROWS = 3, 11


@pytest.mark.parametrize(("numbers", "levels"), [(4, []), (2, [3, 70, 80]), (0, [3, 5]), (0, [70])])
def test_the_fused_layers_give_autograds_values_and_gradients(monkeypatch, numbers, levels):
    stem = RobustStem(numbers, [], levels)

    def build():
        inputs = Embeddings(stem, values=5, cells=8, dropout=0.5)
        first, second = HiddenLayer(inputs.width, 7, 0.5, False), HiddenLayer(7, 7, 0.5, True)
        body = ResidualMLP.of(inputs=inputs, block1=first, block2=second, output=nn.Linear(7, 2))
        body.batchable = True
        return body

    body = stack_members(build, MEMBERS).double()
    for parameter in body.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    dense = body.inputs.dense
    ranks = (SPAN * 1.1) * (torch.rand(MEMBERS, ROWS, dense) - 0.5)  # some lie beyond the grid
    codes = torch.randint(70, (MEMBERS, ROWS, len(stem.large_levels)))
    x = torch.cat([ranks, codes], 2).double()

    # The two paths lay their masks out differently. So a mask here depends on the member and the row alone,
    # apart from the hidden layers', which both paths lay out alike.
    by_row = 2.0 * (torch.rand(MEMBERS, ROWS) < 0.7)
    hidden = 2.0 * (torch.rand(MEMBERS, ROWS, 7) < 0.5)

    def mask_of(self, shape, device):
        if self is not body.inputs.dropout:
            return hidden.double()
        rows_last = shape[-1] == ROWS
        view = (MEMBERS, *[1] * (len(shape) - 2), ROWS) if rows_last else (MEMBERS, ROWS, 1)
        return by_row.double().view(view).expand(shape)

    monkeypatch.setattr(WindowDropout, "mask_of", mask_of)
    monkeypatch.setattr(
        torch, "linspace", lambda *a, linspace=torch.linspace, **k: linspace(*a, **k).double()
    )

    def run():
        output = body(x)
        used = [parameter for parameter in body.parameters() if math.prod(parameter.shape)]
        return output, torch.autograd.grad(output.sin().sum(), used)

    assert body.block1.is_fused(x)
    fused = run()
    monkeypatch.setattr(HiddenLayer, "is_fused", lambda self, x: False)
    torch.testing.assert_close(fused, run())
