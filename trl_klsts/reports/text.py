"""A report for the terminal."""

import textwrap

from .caveats import caveats
from .figures import FIGURES
from .report import Report
from .tables import Cell, Table, describe, tables


def as_text(report: Report) -> str:
    blocks = []
    for name, held_out in report.held_out.items():
        blocks.append(f"Held-out set {name}: {describe(held_out)}")
        blocks += [_aligned(table, report.baseline) for table in tables(report, name)]
    blocks.append("\n".join(textwrap.fill(caveat, 120, subsequent_indent="  ") for caveat in caveats(report)))
    return "\n\n".join(blocks)


def _aligned(table: Table, baseline: str) -> str:
    def texts(cells: list[Cell]) -> list[str]:
        return [" ".join(filter(None, cell)) for cell in cells]

    lines = [[table.title.upper(), *(FIGURES[name].title for name in table.figures)]]
    for label, values, differences in table.rows:
        lines.append([label, *texts(values)])
        if differences:
            lines.append([f"  vs {baseline}", *texts(differences)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
