"""From a recipe file and its overrides to checked settings, data, models and a training run."""
