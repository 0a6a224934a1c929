"""Completeness limits in halo mass and stellar mass, inferred from a catalogue's counts."""

import numpy as np

from halo_rf.errors import InputError, Setting
from halo_rf.samples.sample import Sample
from halo_rf.types import Floats, Ints

_WINDOW_DEX = 0.2
_SHARP_CUT_DEX = 0.05
_MAX_RANGE_DEX = 20  # wider than any physical range of masses
_FALSE_POSITIVE_RATE = 1e-4
_MAX_SATELLITES = 100_000  # more are subsampled


def estimate_completeness_limit(log_mhalo: Floats) -> float | None:
    """Return the mass below which the counts of `log_mhalo` turn over, or None if all are NaN.

    The halo mass function rises monotonically towards low mass, so incompleteness starts in the
    0.2 dex window with the most halos. If that window starts at the least massive halo, the
    catalogue has a sharp cut and is complete down to it.
    """
    sorted_masses = np.sort(log_mhalo[np.isfinite(log_mhalo)])
    if not len(sorted_masses):
        return None
    minimum = sorted_masses[0]
    starts, counts = _count_in_windows(sorted_masses, minimum)
    peak_start = starts[counts.argmax()]
    return float(minimum if peak_start - minimum < _SHARP_CUT_DEX else peak_start + _WINDOW_DEX)


def validate_mass_limit(sample: Sample, min_log_mstar: float = -np.inf) -> None:
    """Raise InputError if the satellite counts of `sample` contradict its declared mass limit.

    The satellite mass function does not fall towards low mass. If the 0.2 dex above the limit have
    significantly fewer than half as many satellites as a higher window, the catalogue is
    incomplete there. Its richness, and so its estimated masses, would be biased low. Satellites
    with `log_mstar` below `min_log_mstar` are ignored.
    """
    from scipy.special import bdtr

    members, origin = sample.members, sample.about.origin
    limits = np.maximum(sample.mass_limit, min_log_mstar)
    excess_dex = (members.log_mstar - limits[members.group])[~members.is_central]
    excess_dex = excess_dex[excess_dex >= 0]
    excess_dex = np.sort(excess_dex[:: 1 + len(excess_dex) // _MAX_SATELLITES])
    if not len(excess_dex):
        return
    starts, counts = _count_in_windows(excess_dex, 0)
    limit_count, peak_count = int(counts[0]), int(counts.max())
    if bdtr(limit_count, limit_count + peak_count, 1 / 3) > _FALSE_POSITIVE_RATE:
        return
    plateau_start = starts[np.argmax(counts >= 0.85 * peak_count)]
    plateau_excess = excess_dex[np.searchsorted(excess_dex, plateau_start)]
    increase_dex = float(np.ceil(100 * plateau_excess - 0.5) / 100)
    if np.nanmax(limits) == (limit := float(np.nanmin(limits))):
        suggested_limit = round(origin.to_user_units(limit + increase_dex), 2)
        hint = (
            t"If all groups have one limit, set {Setting('dataset.mass_limit', suggested_limit)}."
        )
    else:
        hint = (
            t"The counts plateau {abs(origin.to_user_units(increase_dex)):.2f} above the limits: "
            t"correct the values of {Setting('dataset.columns.mass_limit')}."
        )
    raise InputError(
        t"The catalogue is not complete down to its declared limit: the 0.2 dex above the limit "
        t"contain {limit_count / peak_count:.0%} as many satellites as a higher range. A "
        t"complete catalogue has about 100% or more. {hint}"
    )


def _count_in_windows(sorted_values: Floats, first_start: float) -> tuple[Floats, Ints]:
    """Return the starts of sliding windows, in steps of 0.01 dex, and the count in each."""
    last_start = min(sorted_values[-1], first_start + _MAX_RANGE_DEX)
    starts = np.arange(first_start, last_start + 0.01, 0.01)
    stop_indices = np.searchsorted(sorted_values, starts + _WINDOW_DEX)
    return starts, stop_indices - np.searchsorted(sorted_values, starts)
