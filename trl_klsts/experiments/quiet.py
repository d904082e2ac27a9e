"""Keeping the notices of many runs readable."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


def each_notice_once() -> AbstractContextManager[None]:
    """Every run would repeat the audit of the same data."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = len(seen)
        seen.add(record.getMessage())
        return len(seen) > known

    return _filtered(is_new)


def no_notices() -> AbstractContextManager[None]:
    """For a trainer that only scores, whose notices would speak of training."""
    return _filtered(lambda record: False)


@contextmanager
def _filtered(keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    logger = logging.getLogger("trl_klsts")
    logger.filters.insert(0, keep)  # first, so that what it drops does not count as said
    try:
        yield
    finally:
        logger.removeFilter(keep)
