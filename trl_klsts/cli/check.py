"""`trl-klsts check`."""

import sys
from contextlib import redirect_stdout

from ..recipes.request import Request

_SETTINGS_ONLY = ("--settings_only", "--settings-only")


def run(words: list[str]) -> int:
    settings_only = any(word in _SETTINGS_ONLY for word in words)
    request = Request.read([word for word in words if word not in _SETTINGS_ONLY])
    request.enter()
    # Standard output is a recipe that gets saved to a file, so nothing that a library prints may land in it.
    with redirect_stdout(sys.stderr):
        # Imported only now that the recipe's environment variables are set.
        from ..recipes import launcher
        from ..recipes.check_report import audit_data, settings_as_yaml
        from ..recipes.recipe import Recipe
        from ..recipes.resolution import resolve
        from ..training.loss_plan import plan_losses

        options = launcher.take_launcher_options(request)
        launcher.launch_arguments(options, use_cpu=True)
        recipe = Recipe(resolve(request, launcher.launcher_keys()))
        config = recipe.config_without_devices()
        plan = plan_losses(config)
    objective = {"loss_type": config.loss_type} | plan.resolved_fields()
    environment = {"env": request.environment} if request.environment else {}
    print(settings_as_yaml(recipe.settings | objective | options | environment), end="", flush=True)
    if not settings_only:
        for section in audit_data(recipe, config):
            print(f"\n{section}", flush=True)
    return 0
