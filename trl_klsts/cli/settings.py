"""`trl-klsts settings`."""

import textwrap
from dataclasses import MISSING

from ..recipes.schema import FIELDS, hint_of
from ..recipes.values import describe
from ..spelling import did_you_mean


def run(words: list[str]) -> int:
    names = sorted(name for name in FIELDS if not words or any(word.lstrip("-") in name for word in words))
    if not names:
        raise ValueError(f"No setting has {words[0]!r} in its name.{did_you_mean(words[0], FIELDS)}")
    for name in names:
        field = FIELDS[name]
        default = field.default if field.default_factory is MISSING else field.default_factory()
        print(f"{name}: {describe(hint_of(name))} (default: {default!r})")
        if words and "help" in field.metadata:
            text = field.metadata["help"].replace("%%", "%")
            print(textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    "))
    return 0
