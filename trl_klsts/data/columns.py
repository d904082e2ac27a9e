"""Column names: the user's `dataset_columns`, and finding a name among those that a data set has."""

from collections.abc import Collection, Iterable
from typing import Any

from ..spelling import did_you_mean, require_known

PARTS = ("prompt", "chosen", "rejected", "system")
ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
IMAGE_COLUMNS = ("image", "images")
# Where there is no `prompt`: ShareGPT, Orca and Alpaca. The first column of an entry must exist.
PROMPT_ALIASES = (("conversations",), ("messages",), ("question",), ("instruction", "input"), ("input",))


def named_columns(dataset_columns: dict[str, Any]) -> dict[str, list[str]]:
    """The columns named for each part of a pair. No columns for `prompt` means that the answers hold it."""
    named = {}
    for part, value in dataset_columns.items():
        if part not in PARTS and value in PARTS:
            raise ValueError(f"`dataset_columns` maps our name to yours: write {value}: {part}.")
        require_known("dataset_columns", part, PARTS)
        names = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(name, str) and name for name in names) or (part != "prompt" and len(names) != 1):
            expected = "a column, a list of columns or null" if part == "prompt" else "one column"
            raise ValueError(f"`dataset_columns` must give {expected} for {part!r}, not {value!r}.")
        named[part] = names
    if named.get("chosen", ["chosen"]) == named.get("rejected", ["rejected"]):
        raise ValueError("`dataset_columns` reads `chosen` and `rejected` from the same column.")
    return named


def folded(name: str) -> str:
    return name.strip().casefold()


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column called `name`, or else the one that differs from it only in letter case and outer spaces."""
    if name in columns:
        return name
    return next((column for column in columns if folded(column) == folded(name)), None)


def require_column(name: str, columns: Collection[str], source: str, key: str) -> str:
    column = find_column(name, columns)
    if column is None:
        raise ValueError(
            f"There is no column {name!r} in {source}.{did_you_mean(name, columns)} "
            f"Its columns are {listed(columns)}; name the right one in `{key}`."
        )
    return column


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
