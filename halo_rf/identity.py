"""Processor-independent comparison and hashing of datasets.

Vectorized logarithms and powers differ between processors in their last bits, so computed values
are never compared or hashed exactly.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from halo_rf.config import Settings
from halo_rf.types import Bools

_RELATIVE_TOLERANCE = 1e-12
_HASHED_BITS = 20  # of a float's mantissa: six significant digits


def is_close(first: ArrayLike, second: ArrayLike) -> Bools:
    """Return, element by element, whether two values are equal up to rounding errors."""
    return np.asarray(np.isclose(first, second, rtol=_RELATIVE_TOLERANCE, atol=0))


def is_close_to_any(values: ArrayLike, candidates: ArrayLike) -> Bools:
    """Return `np.isin(values, candidates)`, up to rounding errors."""
    values, sorted_candidates = np.asarray(values, float), np.sort(np.append(candidates, np.nan))
    indices = np.searchsorted(sorted_candidates, values - _RELATIVE_TOLERANCE * np.abs(values))
    return is_close(values, sorted_candidates[indices])


def hash_arrays(arrays: Iterable[NDArray[Any]]) -> str:
    """Return a SHA-256 of the arrays, with floats rounded to `_HASHED_BITS` bits.

    A float within a few last bits of a rounding boundary, about one in 10^10, can still change it.
    Decisions therefore use `Fingerprint`, and this hash only labels a dataset.
    """
    digest = hashlib.sha256()
    for values in arrays:
        if values.dtype.kind == "f":
            mantissa, exponent = np.frexp(values)
            rounded_values = np.ldexp(
                np.rint(np.ldexp(mantissa, _HASHED_BITS)), exponent - _HASHED_BITS
            )
            # Canonicalize NaN and -0.0.
            values = np.where(np.isnan(values), np.nan, rounded_values + 0.0)
        digest.update(values.tobytes())
    return digest.hexdigest()


class Fingerprint(Settings):
    """Identifies a set of halos with their target values, in any row order."""

    ids_sha256: str
    target_checksum: float  # the mean absolute target, with a pseudo-random weight for each ID

    @classmethod
    def compute(cls, ids: NDArray[Any], targets: NDArray[Any], holdout_seed: int | None) -> Self:
        """Return the fingerprint. `holdout_seed` is part of it, since it selects the holdout."""
        id_texts = [str(halo_id) for halo_id in ids]
        weights = pd.util.hash_array(np.array(id_texts, dtype=object)) / 2.0**64
        return cls(
            ids_sha256=hashlib.sha256(repr((sorted(id_texts), holdout_seed)).encode()).hexdigest(),
            target_checksum=float(np.average(np.abs(targets), weights=weights)),
        )

    def matches(self, other: Self | None) -> bool:
        """Return whether both describe the same halos."""
        if other is None or self.ids_sha256 != other.ids_sha256:
            return False
        return bool(is_close(self.target_checksum, other.target_checksum))
