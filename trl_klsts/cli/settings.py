"""`trl-klsts settings`."""

import textwrap
from dataclasses import MISSING

from ..recipes.schema import FIELDS, hint_of
from ..recipes.values import describe
from ..spelling import did_you_mean


def run(words: list[str]) -> int:
    words = [word.lstrip("-").replace("-", "_") for word in words]
    for word in words:
        if not any(word in name for name in FIELDS):
            raise ValueError(f"No setting has {word!r} in its name.{did_you_mean(word, FIELDS)}")
    for name in sorted(name for name in FIELDS if not words or any(word in name for word in words)):
        field = FIELDS[name]
        default = field.default if field.default_factory is MISSING else field.default_factory()
        print(f"{name}: {describe(hint_of(name))} (default: {default!r})")
        if words and "help" in field.metadata:
            text = field.metadata["help"].replace("%%", "%")
            print(textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    "))
    return 0
