"""Mistakes in a recipe that only a library can notice, and that it reports as if they were bugs."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_UNEXPECTED_ARGUMENT = re.compile(r"unexpected keyword argument '(\w+)'")
_MISSING_FROM_SCHEDULE = re.compile(r"get_\w+_schedule\w*\(\) missing .*: (.*)")


@contextmanager
def explaining_mistakes(settings: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (TypeError, KeyError, IndexError) as error:
        if (explanation := _explanation(error, settings)) is None:
            raise
        raise ValueError(explanation) from error


def _explanation(error: Exception, settings: dict[str, Any]) -> str | None:
    if isinstance(error, KeyError) and "`metric_for_best_model`" in str(error):
        return str(error.args[0])
    if isinstance(error, IndexError) and traceback.extract_tb(error.__traceback__)[-1].name == "embedding":
        return (
            "A token or a position lies beyond a model's embeddings. Check that the model and any `ref_model` were "
            "made for this tokenizer, and that `max_length` is within their context length."
        )
    if isinstance(error, TypeError) and (match := _MISSING_FROM_SCHEDULE.match(str(error))):
        return f"This `lr_scheduler_type` needs {match[1]} in `lr_scheduler_kwargs`."
    if isinstance(error, TypeError) and (match := _UNEXPECTED_ARGUMENT.search(str(error))):
        for key, value in settings.items():
            if key.endswith(("_kwargs", "_config")) and isinstance(value, dict) and match[1] in value:
                return f"`{key}` cannot hold `{match[1]}` here: {error}."
    return None
