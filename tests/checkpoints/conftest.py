import gc

import pytest


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Trainer collects garbage several times a run, which would take longer than these runs."""
    gc.freeze()
    yield
    gc.unfreeze()
