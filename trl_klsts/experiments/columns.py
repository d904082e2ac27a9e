"""Reading new rows for a saved model: by the columns that it was trained on, or else by the usual ones."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..notices import notice

Read = TypeVar("Read")


def read_as_trained(
    read: Callable[[dict[str, Any]], Read], recorded: dict[str, Any], given: Mapping[str, Any], wanted: set[str]
) -> tuple[Read, dict[str, Any]]:
    """What `read` gives, and the `wanted` settings that it worked with.

    The record's apply all or not at all: its columns without its labels would make the first answer the winner.
    """
    asked = dict.fromkeys(wanted) | {key: given[key] for key in wanted if key in given}
    inherited = {key: value for key, value in recorded.items() if key not in given}
    if "label_column" in given and given["label_column"] != recorded.get("label_column"):
        inherited.pop("label_mapping", None)
    try:
        return read(asked | inherited), asked | inherited
    except ValueError as error:
        if not inherited or ("label_column" in inherited and asked["dataset_columns"]):
            raise
        try:
            found = read(asked)
        except ValueError:
            raise error from None
        notice(f"These rows are read without the model's `{'` and `'.join(inherited)}`, which do not fit: {error}")
        return found, asked
