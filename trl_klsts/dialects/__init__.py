"""Settings written for older TRL and transformers, the alignment handbook or SimPO, under today's names."""

from collections.abc import Collection, Mapping
from typing import Any

from ..notices import notice
from ..spelling import did_you_mean
from .table import KEYS, VALUES
from .translation import Translation

__all__ = ["KEYS", "translate"]


def translate(settings: Mapping[str, Any], known: Collection[str], overrides: Collection[str] = ()) -> dict[str, Any]:
    """Return `settings` with every key in `known`, announcing each change.

    A key in `known` keeps its meaning. Two keys that give one setting different values are an error, unless just one
    of them is among `overrides`, the keys from a command line. All faults are raised together in one `ValueError`.

    >>> translate({"evaluation_strategy": "steps"}, known=["eval_strategy"])
    {'eval_strategy': 'steps'}
    """
    translation = Translation(settings, known, overrides)
    faults = [
        f"Unknown setting `{key}`.{did_you_mean(key, [*known, *KEYS])}" for key in translation.old if key not in KEYS
    ]
    for key, respell in VALUES.items():
        if key in translation.new:
            try:
                respell(translation, key)
            except ValueError as error:
                faults.append(str(error))
    for key, rule in KEYS.items():
        if key in translation.old:
            try:
                rule.apply(translation, key, translation.old.pop(key))
            except ValueError as error:
                faults.append(str(error))
    if faults:
        raise ValueError("\n".join(faults))
    for message in translation.messages:
        notice(message)
    return translation.new
