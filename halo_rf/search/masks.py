"""Feature subsets as int64 bit masks, in which bit i selects column i."""

from collections.abc import Iterable, Sequence

import numpy as np

from halo_rf.types import Ints

MAX_COLUMNS = 63


def encode_mask(subset: Iterable[str], feature_names: Sequence[str]) -> int:
    """Return the mask that selects the names in `subset` from `feature_names`."""
    return sum(1 << feature_names.index(name) for name in set(subset))


def decode_mask(mask: int) -> list[int]:
    """Return the indices of the columns that `mask` selects, in ascending order."""
    return [index for index in range(mask.bit_length()) if mask >> index & 1]


def count_features(masks: Ints) -> Ints:
    """Return the number of features in each of `masks`."""
    return np.bitwise_count(masks).astype(np.int64)


def make_full_mask(column_count: int) -> Ints:
    """Return an array of one mask, which selects all `column_count` columns."""
    return np.array([(1 << column_count) - 1])
