"""TRL's own losses, and which of its options each takes."""

from typing import Any

import trl
from packaging.version import Version

from ..objectives.build import check_number
from ..objectives.modifiers import DIVERGENCES
from ..spelling import require_known

_TAKE_F_DIVERGENCE = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "sft", "udpo")
SORTING = ("aot", "aot_unpaired")
TAKE_SMOOTHING = ("exo_pair", "robust", "udpo", *SORTING)
STOCK_LOSSES = tuple(
    name
    for name in (*_TAKE_F_DIVERGENCE, *SORTING, "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")
    if name != "udpo" or Version(trl.__version__) >= Version("1.20")
)
STOCK_BETA = 0.1


def check_stock_options(settings: Any, stock: list[str], given: dict[str, Any]) -> None:
    """Raise now what TRL would raise once the model has loaded."""
    require_known("f_divergence_type", settings.f_divergence_type, DIVERGENCES)
    for name in stock:
        if settings.f_divergence_type != "reverse_kl" and name not in _TAKE_F_DIVERGENCE:
            raise ValueError(f"`f_divergence_type` is not defined for `loss_type` {name}. Remove it.")
        if settings.use_weighting and name in SORTING:
            raise ValueError(f"`use_weighting` is not defined for `loss_type` {name}, which sorts the pairs.")
        if name == "exo_pair" and not settings.label_smoothing:
            raise ValueError("`loss_type` exo_pair needs a `label_smoothing` above 0, such as 0.001.")
        if name in ("robust", "udpo"):
            check_number("label_smoothing", settings.label_smoothing)
        if name != "sft" and settings.beta == 0:
            raise ValueError(f"`beta` is 0, so `loss_type` {name} would have no finite gradient. Set it above 0.")
        if name != "sft" and given.get("reference_free"):
            raise ValueError(f"`reference_free` is set, but `loss_type` {name} always uses a reference model.")


def options_in_force(settings: Any, stock: list[str]) -> dict[str, Any]:
    in_force = {
        "label_smoothing": settings.label_smoothing and set(stock) & set(TAKE_SMOOTHING),
        "ld_alpha": stock and settings.ld_alpha is not None,
        "f_divergence_type": stock and settings.f_divergence_type != "reverse_kl",
        "f_alpha_divergence_coef": stock and settings.f_divergence_type == "alpha_divergence",
        "discopop_tau": "discopop" in stock,
        "use_weighting": settings.use_weighting,
    }
    return {name: getattr(settings, name) for name, applies in in_force.items() if applies}
