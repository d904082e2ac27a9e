import pytest
import torch

from tests.objectives.cases import config_id, random_batch
from trl_klsts.objectives import build_objective

Z = torch.linspace(-4, 4, 17, dtype=torch.float64)
TIE_CONFIGS = [
    {"tie_loss": "proper"},
    {"tie_loss": "rao_kupper"},
    {"tie_loss": "davidson"},
    {"choice_loss": "matsushita"},
    {"loss_type": "phipo", "potential": "tsallis"},
    {"loss_type": "phipo", "potential": "exponential"},
]


@pytest.mark.parametrize("config", TIE_CONFIGS, ids=config_id)
def test_an_indifferent_model_predicts_the_tie_share(config):
    probabilities = build_objective(tie_share=0.2, **config).probabilities(torch.zeros(1))
    assert probabilities[0].tolist() == pytest.approx([0.4, 0.4, 0.2])


@pytest.mark.parametrize("config", TIE_CONFIGS, ids=config_id)
def test_the_loss_is_least_where_the_predictions_are_the_labels(config):
    objective = build_objective(tie_share=0.2, **config)
    z = (Z / 8).requires_grad_()
    objective.loss(z, objective.probabilities(z.detach())).sum().backward()
    assert z.grad.abs().max() < 1e-9


@pytest.mark.parametrize(
    "config", [*TIE_CONFIGS, {"loss_type": "pmpo", "surrogate": "savage", "margin": 1}], ids=config_id
)
def test_swapping_sides_and_label_changes_nothing(config):
    ties = "surrogate" not in config
    objective = build_objective(tie_share=0.2 * ties, length_penalty=0.1, **config)
    logps, mask, reference = random_batch()
    shares = torch.tensor([[3, 1, ties], [0, 1, 0], [1, 1, 5 * ties]], dtype=torch.float64)
    shares /= shares.sum(1, keepdim=True)
    swapped = objective(*(rows.roll(3, 0) for rows in (logps, mask, reference)), shares=shares[:, [1, 0, 2]])
    torch.testing.assert_close(swapped.losses, objective(logps, mask, reference, shares=shares).losses)


def test_proper_ties_at_threshold_zero_are_the_plain_loss():
    torch.testing.assert_close(build_objective(tie_threshold=0).loss(Z), build_objective().loss(Z))


def test_an_outcome_without_votes_cannot_overflow():
    objective = build_objective("pmpo", surrogate="exponential")
    assert objective.loss(torch.tensor([1000.0]), torch.tensor([[1.0, 0, 0]])).item() == 0


def test_probabilities_without_ties():
    torch.testing.assert_close(build_objective().probabilities(Z)[:, 0], Z.sigmoid())
    exponential = build_objective("pmpo", surrogate="exponential")
    torch.testing.assert_close(exponential.probabilities(Z)[:, 0], (2 * Z).sigmoid())
    assert exponential.probabilities(torch.tensor([-1e4, 1e4])).tolist() == [[0, 1, 0], [1, 0, 0]]
    for objective in (build_objective("pmpo", surrogate="sigmoid"), build_objective("rrhf")):
        with pytest.raises(ValueError, match="no probability"):
            objective.probabilities(Z)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss_type": "pmpo", "tie_share": 0.1}, "`pppo` and `phipo` can"),
        ({"tie_threshold": 0.4, "margin": 0.2}, "`margin` cannot be combined"),
        ({"tie_loss": "davidson", "choice_loss": "square", "tie_share": 0.1}, "needs the log choice loss"),
        ({"tie_loss": "rao_kupper", "tie_threshold": 0}, "above 0"),
        ({"tie_share": 1.0}, "but not all"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(ValueError, match=message):
        build_objective(**fields)


def test_a_potential_that_abstains_by_itself_gets_no_negative_threshold():
    objective = build_objective("phipo", potential=lambda p: p**2 - 0.9 * p, tie_share=0.01)
    assert objective.ties.threshold == 0
    assert objective.probabilities(Z).sum(1).tolist() == pytest.approx([1] * len(Z))


def test_an_argument_that_would_be_passed_over_is_refused():
    z = torch.zeros(1)
    with pytest.raises(ValueError, match="`label_smoothing` cannot be combined with `shares`"):
        build_objective(label_smoothing=0.1).loss(z, shares=torch.tensor([[1.0, 0.0, 0.0]]))
    with pytest.raises(ValueError, match="`margins` cannot be combined with ties"):
        build_objective(tie_threshold=0.5).loss(z, margins=z)
