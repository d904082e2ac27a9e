"""Rows of a JSON or JSON Lines file, with every value as it was written."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from .cells import Row, WrittenFloat, shown
from .text_files import open_text

_DECODER = json.JSONDecoder(parse_float=WrittenFloat)


def json_rows(path: Path) -> Iterator[Row]:
    """One object a line, or one list of objects, whatever the extension says."""
    with open_text(path) as text:
        lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
        number, first = next(lines, (0, ""))
        if first.lstrip().startswith("[") or first.strip() == "{":
            document = _decode(first + text.read(), path, number)
            for index, row in enumerate(document if isinstance(document, list) else [document], 1):
                yield _as_row(row, path, f"item {index}")
        elif first:
            for at, line in chain([(number, first)], lines):
                yield _as_row(_decode(line.rstrip(), path, at), path, f"line {at}")


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        value = _DECODER.decode(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {first_line + error.lineno - 1}, is not valid JSON: {error.msg} at "
            f"{shown(text[error.pos : error.pos + 30])}. Write one object a line, or one list of objects."
        ) from None
    except UnicodeEncodeError as error:
        half = error.object[max(0, error.start - 30) : error.end]
        raise ValueError(f"{path}, from line {first_line}, has half of a Unicode character: {half!r}.") from None
    return value


def _as_row(value: Any, path: Path, place: str) -> Row:
    if not isinstance(value, dict):
        raise ValueError(f"{path}, {place}, is {shown(value)}, where an object with a pair's columns belongs.")
    return value
