import gc
from functools import cache

import pytest

from tests.distributed.job import Job
from tests.distributed.scenarios import SCENARIOS


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """What a scenario gives on one process."""
    gc.freeze()  # Trainer collects garbage several times a run, which takes longer than the run.
    yield cache(lambda name: SCENARIOS[name](Job(tmp_path_factory.mktemp(name))))
    gc.unfreeze()
