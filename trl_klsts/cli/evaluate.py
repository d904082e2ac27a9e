"""`trl-klsts evaluate`."""

import sys
from contextlib import redirect_stdout
from itertools import takewhile

from ..recipes.request import Request


def run(words: list[str]) -> int:
    models = list(takewhile(lambda word: not word.startswith("--"), words))
    if recipes := [word for word in models if word.endswith((".yaml", ".yml"))]:
        raise ValueError(f"The first arguments are models. Give the recipe as `--config {recipes[0]}`.")
    request = Request.read(words[len(models) :])
    if not models and not request.recipe.get("output_dir"):
        raise ValueError("Name a model first, as in `trl-klsts evaluate MODEL --held_out pairs.jsonl`.")
    request.enter()
    with redirect_stdout(sys.stderr):
        # Imported only now that the recipe's environment variables are set.
        from ..experiments.arguments import Arguments
        from ..experiments.evaluation import run_evaluation

        report = run_evaluation(Arguments.of_request(request), models or [request.recipe["output_dir"]], None)
    print(report)
    return 0
