"""`trl-klsts inspect`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from ..notices import notice
from ..recipes.request import Request


def run(words: list[str]) -> int:
    request = Request.read([word for word in words if word != "--json"])
    plot_words = request.overrides.pop("plot", None)
    if plot_words is not None and len(plot_words) != 1:
        raise ValueError("`--plot` takes one file name, such as `--plot loss.png`. Put a recipe first.")
    request.enter()
    # Standard output may be read as JSON, so nothing that a library or the user's module prints may land in it.
    with redirect_stdout(sys.stderr):
        # Imported only now that the recipe's environment variables are set.
        from .. import theory
        from ..recipes import launcher
        from ..recipes.resolution import resolve

        launcher.take_launcher_options(request)
        terms = _terms(resolve(request, launcher.launcher_keys()))
        inspections = [theory.inspect(loss_type, **fields) for loss_type, fields in terms.items()]
        if plot_words:
            theory.plot(*inspections, path=plot_words[0])
    if "--json" in words:
        print(json.dumps([inspection.to_dict() for inspection in inspections], indent=2))
    else:
        print("\n\n".join(map(str, inspections)))
    return 0


def _terms(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The fields of each loss that can be inspected. No config is built, as it would refuse a faulty function."""
    from ..objectives.build import OBJECTIVE_FIELDS, TRL_FIELDS, method_named, unread_field
    from ..objectives.methods import METHODS
    from ..spelling import require_known
    from ..training.stock_options import STOCK_LOSSES

    names = settings.get("loss_type") or ["sigmoid"]
    for name in names:
        require_known("loss_type", name, [*METHODS, *STOCK_LOSSES])
    read = {name: method_named(name).fields for name in names if name in METHODS or name == "sigmoid"}
    if not read:
        raise ValueError(
            f"`loss_type` {', '.join(names)} is computed by TRL and has no ψ and G here. "
            "To inspect its formula, give it as `--loss_type pmpo --surrogate your_module.function`."
        )
    for name in names:
        if name not in read:
            notice(f"`loss_type` {name} is computed by TRL, and is left out.")
    given = {key: settings[key] for key in OBJECTIVE_FIELDS if settings.get(key) is not None}
    for key in given:
        if not any(key in fields for fields in read.values()):
            raise unread_field(key, names)
    shared = {key: settings.get(key) for key in TRL_FIELDS}
    if settings.get("label_column") and not {"tie_threshold", "tie_loss"} & set(given):
        notice("No data is read, so ties in `label_column` are left out. `--tie_threshold` brings them in.")
    if settings.get("margin_column"):
        notice("No data is read, so the margins in `margin_column` count as 0.")
        shared["margin"] = 0.0
    return {name: shared | {key: given[key] for key in fields & set(given)} for name, fields in read.items()}
