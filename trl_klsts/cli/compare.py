"""`trl-klsts compare`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from ..recipes.request import Request


def run(words: list[str]) -> int:
    request = Request.read(words)
    request.enter()
    # Standard output has the tables alone, without the logs of training.
    with redirect_stdout(sys.stderr):
        # Imported only now that the recipe's environment variables are set.
        from ..experiments.arguments import Arguments
        from ..experiments.comparison import run_comparison

        report = run_comparison(arguments := Arguments.of_request(request))
    print(report, flush=True)
    print(f"\nReport: {Path(arguments.settings['output_dir'], 'report.html')}", file=sys.stderr)
    return 0 if any(result.group and result.finished for result in report.results) else 1
