import pytest
import torch


@pytest.mark.parametrize("layers", [[[0, 1, 2]], [[2, 0], [1, 3]], [[4], [0, 5], [3], [2, 1], [6]]])
def test_the_chain_gives_the_same_probabilities_in_place(network, layers):
    chain = network(layers=layers).likelihood
    chain.temperature.fill_(1.7)
    chain.offset.normal_()
    z = torch.randn(10, 9, 4)
    with_autograd = chain.probs(z)
    assert with_autograd.requires_grad
    with torch.no_grad():
        torch.testing.assert_close(chain.probs(z), with_autograd, atol=1e-4, rtol=0)
