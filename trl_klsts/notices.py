"""One-line messages to the person running the job."""

import logging
import os

_logger = logging.getLogger("trl_klsts")


def notice(message: str) -> None:
    """Say `message` on the first process only. It goes to standard error unless logging is configured."""
    if int(os.environ.get("RANK", "0")) <= 0:
        _logger.warning("[trl-klsts] %s", message)
