"""Freeing one run's models before the next loads its own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils.memory import clear_device_cache


def free_memory() -> None:
    """A trainer refers to itself, so only the garbage collector releases it."""
    clear_device_cache(garbage_collection=True)


@contextmanager
def quick_collections() -> Iterator[None]:
    """Hide what exists already from the collector. Walking the imported libraries takes longer than a small run."""
    if gc.get_freeze_count():  # the caller manages this
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
