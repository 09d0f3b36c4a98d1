import pytest
from pyro import distributions as dist
from torch import nn

from pyro_vbc import Guide, VBClassifier
from pyro_vbc.training.optimizers import make_optimizer


def guide_with_a_layer_named(name):
    class Mine(Guide):
        def __init__(self, dim):
            super().__init__(dim)
            self.add_module(name, nn.Linear(dim, dim))

        def forward(self, features):
            return dist.Normal(getattr(self, name)(features), 1.0).to_event(1)

    return Mine


def treatments(model):
    optimizer = make_optimizer(model._predictor.plan, model.module_)
    groups = optimizer.param_groups
    return {
        p: (group["share"], group["weight_decay"], group["muon"]) for group in groups for p in group["params"]
    }


@pytest.mark.parametrize("name", ["conv1", "gain", "inputs", "links"])
def test_a_parameters_name_does_not_change_its_training(blobs, name):
    fits = [VBClassifier(guide_with_a_layer_named(own), members=2, epochs=1) for own in (name, "layer")]
    first, second = (fit.fit(blobs.x[:100], blobs.y[:100]).predict_proba(blobs.x[:9]) for fit in fits)
    assert (first == second).all()


def test_each_role_of_the_tabular_encoder_gets_its_treatment(blobs):
    model = VBClassifier(members=2, epochs=1, weight_decay=0.1).fit(blobs.x[:100], blobs.y[:100])
    body, found = model.module_.encoder.body, treatments(model)
    assert found[body.block2.linear.weight] == (1.6, pytest.approx(0.03), True)
    assert found[body.block2.linear.bias] == (1, 0, False)
    assert found[body.inputs.gain] == (4, 0, False) and found[body.inputs.mix] == (3, 0, False)
    assert found[model.module_.q.loc.weight] == (1, 0, False)
