import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.special import expit

from tests.theory.potentials import SEEDS, random_piecewise, tensor
from trl_klsts.objectives import build_objective
from trl_klsts.objectives.learned import PiecewisePotential
from trl_klsts.objectives.numerics import derivative
from trl_klsts.objectives.potential import FunctionPotential

X = torch.linspace(-6, 6, 25, dtype=torch.float64)
P = torch.linspace(0.01, 0.99, 25, dtype=torch.float64)
METHODS = ["__call__", "link", "choice", "conjugate", "value_at_logit", "link_at_logit"]


@pytest.mark.parametrize("seed", SEEDS)
def test_closed_forms_agree_with_what_follows_from_phi_alone(seed):
    closed = random_piecewise(seed)
    derived = FunctionPotential(closed)
    for name, points in [("link", P), ("choice", X), ("conjugate", X), ("value_at_logit", X), ("link_at_logit", X)]:
        torch.testing.assert_close(getattr(closed, name)(points), getattr(derived, name)(points), atol=1e-9, rtol=0)
    torch.testing.assert_close(derivative(closed.conjugate, X), closed.choice(X))
    assert closed.symmetric == (seed % 2 == 0)


def test_conjugate_is_the_area_under_the_interpolated_choice_function():
    potential = PiecewisePotential([-1, 0, 2], [-3, -0.5, 1])

    def choice(x):
        return expit(np.interp(x, [-101, 0, 102], [-253, -0.5, 76]))

    for x in (-4.0, 0.0, 0.7, 9.0):
        area = quad(choice, -50, x, points=[min(x, 0)])[0]
        assert potential.conjugate(tensor(x)).item() == pytest.approx(area, abs=1e-9)


def test_a_straight_logit_is_dpo():
    generator = torch.Generator().manual_seed(0)
    logps, reference = -100 * torch.rand(2, 6, 9, generator=generator, dtype=torch.float64)
    learned = build_objective("phipo", potential=PiecewisePotential([-1, 1], [-1, 1]))
    mask = torch.ones(6, 9)
    torch.testing.assert_close(learned(logps, mask, reference), build_objective()(logps, mask, reference))


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_keeps_dtype_and_device_and_reads_no_value(device, dtype):
    potential = random_piecewise(1)
    for name in METHODS:
        points = P.to(device, dtype).expand(2, -1).T
        with torch.inference_mode():
            getattr(potential, name)(points)
        result = getattr(potential, name)(points := points.clone().requires_grad_())
        result.sum().backward()
        assert (result.dtype, result.device.type, points.grad.dtype) == (dtype, device, dtype)
        if device != "meta":
            torch.testing.assert_close(result.cpu(), getattr(potential, name)(points.cpu().double()).to(dtype))


@pytest.mark.parametrize("correction", ["none", "kl"])
def test_extreme_completions_have_finite_losses_and_gradients(correction):
    objective = build_objective("phipo", potential=random_piecewise(1), length_correction=correction)
    logps = torch.tensor([[0.0], [-3000.0], [-3000.0], [0.0]], requires_grad=True)
    losses = objective(logps, torch.ones(4, 1), torch.full((4, 1), -5.0)).losses
    losses.sum().backward()
    assert losses.isfinite().all() and logps.grad.isfinite().all() and losses[1] > losses[0]
