"""Type aliases that every layer uses."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

HaloMass = Literal["200m", "200c", "500c", "vir"]

Progress = Callable[[str, int, int], None]
"""Called as `progress(task, done, total)`: with `done=0` first, and `done=total` last."""


def ignore_progress(task: str, done: int, total: int) -> None:
    """Discard a progress report."""
