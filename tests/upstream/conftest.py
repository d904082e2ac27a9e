from tests.checkpoints.conftest import quick_garbage_collection  # noqa: F401
