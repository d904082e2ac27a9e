"""Which settings and environment variables must never be printed."""

import re

# Some words are run into others, as in PGPASSWORD. The short ones count only as whole words: PAT is not PATH.
_SECRET = re.compile(
    r"secret|password|passwd|passphrase|(token|credentials?|apikey|(^|[_.])(key|pat|pass|pwd|auth))($|_)", re.IGNORECASE
)
_URL_USER = re.compile(r"://[^/\s]+@")
_URL_PARAMETER = re.compile(r"[?&]([\w.-]+)=")
_VOCABULARY = re.compile(r"(pad|eos|bos|unk|image)_token", re.IGNORECASE)


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name)) and not _VOCABULARY.search(name)


def holds_secret(name: str, value: object) -> bool:
    """Whether `value` is text under a secret's name, or a URL with credentials under any name, or lists one."""
    if isinstance(value, list | tuple):
        return any(holds_secret(name, item) for item in value)
    if not isinstance(value, str):
        return False
    parameters = _URL_PARAMETER.findall(value) if "://" in value else []
    is_signed = any(is_secret(key) or key.lower().endswith(("sig", "signature")) for key in parameters)
    return is_secret(name) or is_signed or bool(_URL_USER.search(value))
