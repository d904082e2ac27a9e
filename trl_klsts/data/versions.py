"""Parts of cache keys that `datasets` would leave out."""

from collections.abc import Iterable
from functools import cache
from hashlib import file_digest, sha256
from importlib.metadata import version
from pathlib import Path


@cache
def code_version() -> str:
    """A hash of the code that reads and tokenises. `datasets` keys its cache on a function's name, not on its body."""
    digest = sha256(" ".join(version(name) for name in ("transformers", "tokenizers", "trl")).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def content_hash(paths: Iterable[Path]) -> str:
    """`datasets` goes by a file's modification time, which copies and archives preserve."""
    digest = sha256()
    for path in paths:
        with path.open("rb") as stream:
            digest.update(file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:32]
