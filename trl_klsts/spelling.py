"""Suggestions for misspelt names."""

from collections.abc import Iterable
from difflib import get_close_matches


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest of `known`; empty where none is near."""
    names, name = list(known), str(name).lower()
    # TRL names DPO after its function, and by spelling the nearest is another loss.
    nearest = ["sigmoid"] if name == "dpo" and "sigmoid" in names else get_close_matches(name, names, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require_known(key: str, name: object, known: Iterable[str]) -> None:
    names = list(known)
    if name not in names:
        raise ValueError(f"Unknown `{key}` {name!r}.{did_you_mean(name, names)} Choose from: {', '.join(names)}.")
