"""The package's own source, parsed."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]


@cache
def parsed_modules():
    return {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in (ROOT / "trl_klsts").rglob("*.py")}
