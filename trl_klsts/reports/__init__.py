"""Held-out figures with their noise, as data, as tables and as a page with plots."""

from .figures import FIGURES
from .intervals import Difference, Estimate
from .pairs import Labels, Scores
from .report import UNTRAINED, HeldOut, Report, untrained
from .results import Result, Run
from .saving import save_report

__all__ = [
    "FIGURES",
    "UNTRAINED",
    "Difference",
    "Estimate",
    "HeldOut",
    "Labels",
    "Report",
    "Result",
    "Run",
    "Scores",
    "save_report",
    "untrained",
]
