"""The theory behind the objectives, as functions to design and check a loss with. Everything runs on the CPU."""

from .axioms import Axioms, AxiomVerdict, check_axioms
from .binary import as_loss, expected_loss, flip, loss_from_potential, rescale
from .bregman import as_potential, bregman_divergence, conjugate, fenchel_young
from .calibration import choice_function, fitted_margin
from .choices import choice_table, lottery_table
from .composite import complete_loss, loss_from_surrogate
from .inspection import Inspection, inspect
from .learning import fit_potential, log_likelihood
from .lengths import length_exponent, length_mean
from .multiclass import best_report, loss_from_link, one_vs_rest_loss, regret, separable_loss
from .plots import plot
from .policy import Optimum, optimal_policy
from .properness import Properness, check_properness
from .representation import Representation, fit_representation
from .tabular import train_tabular
from .verdict import Verdict

__all__ = [
    "AxiomVerdict",
    "Axioms",
    "Inspection",
    "Optimum",
    "Properness",
    "Representation",
    "Verdict",
    "as_loss",
    "as_potential",
    "best_report",
    "bregman_divergence",
    "check_axioms",
    "check_properness",
    "choice_function",
    "choice_table",
    "complete_loss",
    "conjugate",
    "expected_loss",
    "fenchel_young",
    "fit_potential",
    "fit_representation",
    "fitted_margin",
    "flip",
    "inspect",
    "length_exponent",
    "length_mean",
    "log_likelihood",
    "loss_from_link",
    "loss_from_potential",
    "loss_from_surrogate",
    "lottery_table",
    "one_vs_rest_loss",
    "optimal_policy",
    "plot",
    "regret",
    "rescale",
    "separable_loss",
    "train_tabular",
]
