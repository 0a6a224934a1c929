"""Numba compilation with a cache that tolerates read-only directories."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

from halo_rf.files import get_cache_directory


def compile_cached[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Return `numba.njit(cache=True, **options)`, without its error for an unwritable cache.

    Machine code is cached in Numba's default directories, or else in halo-rf's cache directory.
    If none of them is writable, each process compiles the function again.
    """

    def compile_function(function: F) -> F:
        dispatcher: Any = numba.njit(**options)(function)
        config: Any = numba.config
        default_directory = config.CACHE_DIR
        for directory in (default_directory, str(get_cache_directory() / "numba")):
            config.CACHE_DIR = directory
            with suppress(RuntimeError):  # Numba found no writable directory
                dispatcher.enable_caching()
                break
        config.CACHE_DIR = default_directory
        compiled_function: F = dispatcher
        return compiled_function

    return compile_function
