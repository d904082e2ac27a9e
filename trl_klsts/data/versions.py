"""What cached results depend on beyond their inputs."""

from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path


@cache
def code_version() -> str:
    """A hash of the code that reads and tokenises. `datasets` keys its cache on a function's name, not on its body."""
    digest = sha256(" ".join(version(name) for name in ("transformers", "tokenizers", "trl")).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
