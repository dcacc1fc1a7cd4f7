"""The `ringreduce` logger. Modules log through `logging.getLogger(__name__)`."""

from __future__ import annotations

import logging

from ringreduce.settings import Settings

TRACE = 5


def configure(settings: Settings, rank: int) -> None:
    """Set the level and, unless the user has given the logger a handler, write to standard error."""
    logger = logging.getLogger("ringreduce")
    logger.setLevel(TRACE if settings.log_level == "TRACE" else settings.log_level)
    logger.handlers = [handler for handler in logger.handlers if handler.name != __name__]
    if logger.handlers:
        return
    handler = logging.StreamHandler()
    handler.name = __name__
    time = "" if settings.log_hide_time else "%(asctime)s "
    handler.setFormatter(logging.Formatter(f"{time}ringreduce rank {rank} %(levelname)s: %(message)s"))
    logger.addHandler(handler)
    logger.propagate = False  # A script's basicConfig() would print every line a second time.
