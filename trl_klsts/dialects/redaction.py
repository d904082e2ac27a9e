"""Which settings and environment variables must never be printed."""

import re

_SECRET = re.compile(r"(^|[_.])(token|secret|password|passwd|credentials?|key|apikey)($|_)", re.IGNORECASE)
_VOCABULARY = re.compile(r"(pad|eos|bos|unk|image)_token", re.IGNORECASE)


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name)) and not _VOCABULARY.search(name)
