"""The files that a report is saved as. Later releases may add keys to the JSON without a new version."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..atomic import write_atomically
from ..notices import notice
from .caveats import caveats
from .page import as_html
from .report import Report
from .results import Result

FORMAT_VERSION = 1
_RESULT_KEYS = ("name", "group", "objective", "settings", "reference_free")
_RUN_KEYS = ("seed", "folder", "recipe", "seconds", "error", "figures", "reliability")


def save_report(report: Report, folder: str | Path) -> None:
    """Write report.json and report.html."""
    content = {
        "format_version": FORMAT_VERSION,
        "baseline": report.baseline,
        "held_out": report.held_out,
        "results": [_as_data(result) for result in report.results],
        "notes": list(caveats(report)),
    }
    text = json.dumps(content, indent=1, default=asdict, allow_nan=False)
    write_atomically(Path(folder, "report.json"), f"{text}\n".encode())
    write_atomically(page := Path(folder, "report.html"), as_html(report).encode(errors="replace"))
    notice(f"The report is {page}, and its figures are in report.json beside it.")


def _as_data(result: Result) -> dict[str, Any]:
    runs = [{key: getattr(run, key) for key in _RUN_KEYS} for run in result.runs]
    return {key: getattr(result, key) for key in (*_RESULT_KEYS, "figures", "differences")} | {"runs": runs}
