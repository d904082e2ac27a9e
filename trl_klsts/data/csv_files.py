"""Rows of a CSV or TSV file, with every cell as text."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from .cells import CellError, Row
from .columns import folded
from .messages import listed_messages
from .text_files import open_text

MAX_CELL_CHARACTERS = 50_000_000
_SEPARATORS = ",\t;|"
_HEADER_LINES = 20


def csv_rows(path: Path, text_columns: Collection[str]) -> Iterator[Row]:
    """The rows below the header, which is the first line to name two of `text_columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    lines_above, header_line, separator = _find_header(path, text_columns)
    # A leading space is part of an answer, unless the header shows that one follows every separator.
    is_spaced = header_line.count(separator) == header_line.count(f"{separator} ") > 0
    with open_text(path) as text:
        lines = islice(text, lines_above, None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        records = _records(reader, path, lines_above)
        _, header = next(records, (0, []))
        names = [name.strip() or f"column_{position}" for position, name in enumerate(header, 1)]
        if repeated := [name for name in names if list(map(folded, names)).count(folded(name)) > 1]:
            raise ValueError(f"{path} has more than one column called {repeated[0]!r}.")
        width = max((position for position, name in enumerate(header, 1) if name.strip()), default=0)
        holds_text = [name for name in names[:width] if folded(name) in text_columns]
        for line, cells in records:
            if cells == header:
                continue  # Joined files repeat it.
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise ValueError(
                    f"{path}, line {line}, has {len(cells)} cells where the header on line {lines_above + 1} has "
                    f"{width}. Put quotes around text that holds {separator!r} or a line break, and remove lines "
                    "that are not pairs."
                )
            row: Row = dict(zip(names[:width], cells, strict=False))
            try:
                row |= {name: listed_messages(row[name], name) for name in holds_text}
            except CellError as error:
                raise ValueError(f"{path}, line {line}, {error}") from None
            yield row


def _find_header(path: Path, text_columns: Collection[str]) -> tuple[int, str, str]:
    """The number of lines above the header, such as a title, then the header itself and its separator."""
    with open_text(path) as text:
        lines = list(islice(text, _HEADER_LINES))
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            if len({folded(name).strip('"') for name in line.split(separator)} & set(text_columns)) >= 2:
                return number, line, separator
    number, line = next(((n, line) for n, line in enumerate(lines) if line.strip(_SEPARATORS + " \n")), (0, ""))
    return number, line, max(_SEPARATORS, key=line.count)


def _records(reader: Any, path: Path, lines_above: int) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line that it starts on."""
    line = lines_above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}, cannot be split into cells: {error}. A cell that opens with a quote must close "
            "with one, and quotes inside it are doubled."
        ) from None
