"""Suppression of other libraries' log records."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_logger(logger_name: str) -> Iterator[None]:
    """Drop records of `logger_name` below CRITICAL within the block. Exceptions still propagate."""
    logger = logging.getLogger(logger_name)
    original_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(original_level)
