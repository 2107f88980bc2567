import math

import pytest
import torch
from harness import as_module, device_for, launches, library_calls

import agspeed_oss

COUNT = 20_000


def compiled(function, backend="cpp"):
    return agspeed_oss.optimize(as_module(function), backend=backend, strict=True)


def draws(x):
    uniforms = torch.rand_like(x), torch.rand(COUNT, device=x.device), (x.clone().uniform_(-3, 5) + 3) / 8
    normals = torch.randn_like(x), torch.randn(COUNT, device=x.device), (x.clone().normal_(2, 3) - 2) / 3
    return (
        x * torch.empty_like(x).bernoulli_(0.2),
        torch.rand_like(x, dtype=torch.bfloat16),
        uniforms,
        normals,
    )


def test_draws_are_independent_and_have_their_distributions(backend):
    model = compiled(lambda x: [x * 2, draws(x.detach())], backend)
    x = torch.ones(COUNT, device=device_for(backend), requires_grad=True)
    _, (coins, narrow, uniforms, normals) = model(x)
    assert not library_calls(agspeed_oss.report(model).to_dict())
    noise = COUNT**-0.5
    assert coins.unique().tolist() == [0, 1] and abs(coins.mean() - 0.2) < 2 * noise
    assert all(each.min() >= 0 and each.max() < 1 for each in (narrow, *uniforms))
    flat = torch.stack([*uniforms, *((1 + (each / math.sqrt(2)).erf()) / 2 for each in normals)]).cpu()
    assert (flat.sort().values - torch.linspace(0, 1, COUNT)).abs().max() < 2.5 * noise  # Kolmogorov's test
    with_neighbours = torch.cat([flat, flat.roll(1, 1)])
    assert (with_neighbours.corrcoef() - torch.eye(12)).abs().max() < 5 * noise


def test_stochastic_depth_fuses_and_follows_the_generator():
    def block(x):
        return x + x.sin() * x.new_empty(len(x), 1).bernoulli_(0.5).div_(0.5)

    model, x = compiled(block), torch.randn(64, 37, requires_grad=True)
    model(x)
    state, first = torch.get_rng_state(), model(x)
    (grad,) = torch.autograd.grad(first.sum(), x)
    torch.testing.assert_close(grad, 1 + 2 * x.cos() * (first != x).any(1, keepdim=True))
    assert not torch.equal(model(x), first)
    torch.set_rng_state(state)
    assert torch.equal(model(x), first) and launches(agspeed_oss.report(model).to_dict()) == (2, 1)


def test_a_probability_above_one_raises():
    with pytest.raises(RuntimeError, match="expects p to be in"):
        compiled(lambda x: x * torch.empty_like(x).bernoulli_(1.5))(torch.ones(9, requires_grad=True))
