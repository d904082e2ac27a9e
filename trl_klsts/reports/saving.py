"""The files that a report is saved as."""

from pathlib import Path

from ..notices import notice
from .files import write_atomically
from .page import as_html
from .report import Report


def save_report(report: Report, folder: str | Path) -> None:
    write_atomically(page := Path(folder, "report.html"), as_html(report).encode(errors="replace"))
    notice(f"The report is {page}.")
