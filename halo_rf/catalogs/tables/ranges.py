"""Validation that the `values` parsed from a `column` are physically possible in its unit."""

from string.templatelib import Template

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import REDSHIFT
from halo_rf.catalogs.tables.cells import compute_range, describe_column
from halo_rf.catalogs.tables.settings import TableSettings, name_column
from halo_rf.catalogs.tables.units import DEFAULT_UNITS, Scale
from halo_rf.constants import LIGHT_KMS
from halo_rf.errors import InputError, Placeholder, Setting
from halo_rf.types import Floats

MAX_LOG_MASS = {"stellar_mass": 13.5, "halo_mass": 16.5}  # in log Msun
_MIN_LOG_MASS = {"stellar_mass": -np.inf, "halo_mass": 5.0}
_MIN_MEDIAN_LOG_MASS = {"stellar_mass": 4.0, "halo_mass": 8.0}
_MIN_MAGNITUDE, _MAX_MAGNITUDE = -30, 40
_MAX_REDSHIFT = 20
_MIN_MASS_COUNT, _MIN_POSITION_COUNT = 10, 30  # for the tests on a distribution
_HUBBLE_DISTANCE_MPC = LIGHT_KMS / 70  # approximate
_MEAN_STELLAR_DENSITY = 3e8  # Msun / Mpc^3
_LOG_MASS_AT_MAGNITUDE_ZERO = 2.2
# Read as degrees, radians raise the density of galaxies 3,300 times, and hours 15 times.
_MAX_OVERDENSITY, _HIGH_OVERDENSITY = 60, 5
_MEDIAN_SAMPLE_SIZE = 50_000


def summarize_values(values: Floats) -> Floats:
    """Return the minimum, median and maximum of `values`. The median is that of a subsample."""
    low, high = compute_range(values)
    subsample = np.append(values[:: 1 + len(values) // _MEDIAN_SAMPLE_SIZE], [low, high])
    return np.array([low, pd.Series(subsample).dropna().median(), high])


def validate_not_empty(column: pd.Series, values: Floats, key: str) -> None:
    """Reject a `column` with no value, which would be treated as if it had not been named."""
    if not np.isnan(values).all():
        return
    hint = t"Name another column in {name_column(key)}, or set {name_column(key, None)}."
    if key in ("stellar_mass", "magnitude"):
        hint = (
            t"Set {name_column('stellar_mass')} to masses, or {name_column('magnitude')} to "
            t"magnitudes."
        )
    raise InputError(
        t"{describe_column(column)} has no usable {key.replace('_', ' ')}: every value is blank, "
        t"zero, a sentinel or of the wrong sign. {hint}"
    )


def validate_magnitudes(column: pd.Series, values: Floats, settings: TableSettings) -> None:
    """Raise InputError if `values` are beyond the range of galaxies' magnitudes."""
    invalid_values = values[(values < _MIN_MAGNITUDE) | (values > _MAX_MAGNITUDE)]
    if len(invalid_values):
        value = invalid_values[0]
        raise InputError(
            t"{describe_column(column)} contains {value:g}, but a galaxy's magnitude must be "
            t"between {_MIN_MAGNITUDE} and {_MAX_MAGNITUDE}. For masses, set "
            t"{name_column('stellar_mass')} instead. {_suggest_sentinel(value, settings)}"
        )


def validate_masses(
    column: pd.Series, values: Floats, quantity: str, scale: Scale, settings: TableSettings
) -> None:
    """Raise InputError if `values`, in the unit `scale`, are beyond the range of `quantity`."""
    if _are_possible_masses(values, quantity, scale, settings.h):
        return
    key = f"dataset.units.{quantity}"
    # Some multiple of Msun fits any values, so a suggested multiple could be the wrong unit.
    hint = (
        t"Look up the catalogue's unit, which the values do not determine, and declare it in "
        t"{Setting(key)}: any multiple of Msun is valid, as in 1e6_msun, 1e9_msun or 1e10_msun_h."
    )
    for unit, candidate_scale in (("log_msun", Scale(1, is_log=True)), ("msun", Scale(1))):
        if _are_possible_masses(values, quantity, candidate_scale, None):
            hint = (
                t"Set {Setting(key, unit)}, or {unit}_h with {Setting('dataset.h')} if the masses "
                t"are in Msun/h."
            )
    low, median, high = summarize_values(values)
    if _are_possible_masses(np.array([median]), quantity, scale, settings.h):
        is_high_valid = _are_possible_masses(np.array([median, high]), quantity, scale, settings.h)
        hint = t"{hint} {_suggest_sentinel(low if is_high_valid else high, settings)}"
    unit = getattr(settings.units, quantity) or column.attrs["unit"] or DEFAULT_UNITS[quantity]
    raise InputError(
        t"{describe_column(column)} runs from {low:g} to {high:g} (median {median:g}), which "
        t"cannot be a {quantity.replace('_', ' ')} in {unit}. {hint}"
    )


def _are_possible_masses(values: Floats, quantity: str, scale: Scale, h: float | None) -> bool:
    value_count = len(values) - np.count_nonzero(np.isnan(values))
    if not value_count:
        return True
    summary = summarize_values(values)
    # Logarithms read as 1e10 Msun are possible individually, but span less than a factor of three.
    resembles_logarithms = summary[0] > 6 and summary[-1] < MAX_LOG_MASS[quantity]
    if resembles_logarithms and not scale.is_log and value_count >= _MIN_MASS_COUNT:
        return False
    low, median, high = scale.to_log(summary, h)
    return bool(
        low >= _MIN_LOG_MASS[quantity]
        and median >= _MIN_MEDIAN_LOG_MASS[quantity]
        and high <= MAX_LOG_MASS[quantity]
    )


def _suggest_sentinel(value: float, settings: TableSettings) -> Template:
    sentinels = [Placeholder(f"{sentinel:.9g}") for sentinel in (value, *settings.sentinels)]
    return t"If {value:g} marks a missing value, set {Setting('dataset.sentinels', sentinels)}."


def validate_redshifts(column: pd.Series, values: Floats, key: str) -> None:
    """Raise InputError if `values` are missing, or `key` confuses a redshift with cz in km/s."""
    validate_not_empty(column, values, key)
    _, maximum = compute_range(np.abs(values) if key == "cz" else values)
    if key == "cz" and maximum < _MAX_REDSHIFT:
        raise InputError(
            t"{describe_column(column)} has a maximum of {maximum:g}, which cannot be cz in km/s. "
            t"If it is a redshift, set {name_column('cz', None)} "
            t"{name_column('redshift', column.name)}."
        )
    if key == "redshift" and maximum > _MAX_REDSHIFT:
        raise InputError(
            t"{describe_column(column)} has a maximum of {maximum:g}, which cannot be a redshift. "
            t"If it is cz in km/s, set {name_column('redshift', None)} "
            t"{name_column('cz', column.name)}."
        )


def validate_angles(column: pd.Series, degrees: Floats, limit: int) -> None:
    """Raise InputError if `degrees` are beyond ±`limit`."""
    low, high = compute_range(degrees)
    if max(-low, high) > limit + 1e-4:
        raise InputError(
            t"{describe_column(column)} runs from {low:g} to {high:g} degrees, beyond ±{limit}. "
            t"Check their units, and that {name_column('ra')} and {name_column('dec')} are not "
            t"swapped."
        )


def validate_degrees(ra_column: pd.Series, frame: pd.DataFrame, settings: TableSettings) -> None:
    """Raise InputError if the coordinates among the converted columns are in radians or hours.

    A small field near RA 0 has the same range in degrees, so this tests the galaxies' clustering.
    """
    ra, dec, log_mstar, redshift = np.broadcast_arrays(
        frame["ra"],
        frame["dec"],
        frame.get("log_mstar", np.nan),
        frame.get(REDSHIFT, settings.redshift or np.nan),
    )
    row_mask = np.isfinite(ra + dec + log_mstar) & (redshift > 0)
    if row_mask.sum() < _MIN_POSITION_COUNT:
        return
    ra, dec, log_mstar, redshift = (array[row_mask] for array in (ra, dec, log_mstar, redshift))
    masses = 10 ** (log_mstar + (_LOG_MASS_AT_MAGNITUDE_ZERO if settings.columns.magnitude else 0))
    overdensity = _compute_overdensity(ra, dec, redshift, masses)
    fits_radians = np.abs(ra).max() <= 2 * np.pi + 1e-3 and np.abs(dec).max() <= np.pi / 2 + 1e-3
    fits_hours = ra.min() >= 0 and ra.max() <= 24
    if fits_radians and (np.ptp(ra) > 6.1 or overdensity > _MAX_OVERDENSITY):
        unit = "radians"
        hint = t"{Setting('dataset.units.ra', 'rad')} {Setting('dataset.units.dec', 'rad')}"
    elif fits_hours and _is_compressed_in_ra(ra, dec, redshift, overdensity > _HIGH_OVERDENSITY):
        unit, hint = "hours", t"{Setting('dataset.units.ra', 'hourangle')}"
    else:
        return
    raise InputError(
        t"{describe_column(ra_column)} runs from {ra.min():g} to {ra.max():g}, and the "
        t"distribution of the galaxies suggests {unit}, not degrees. If so, set {hint}. For a "
        t"small field in degrees, set {Setting('dataset.units.ra', 'deg')}."
    )


def _compute_overdensity(ra: Floats, dec: Floats, redshift: Floats, masses: Floats) -> float:
    """Return the stellar mass density over the cosmic mean.

    It is the median of five redshift shells, so that one cluster does not dominate.
    """
    edges = np.linspace(np.percentile(redshift, 1), np.percentile(redshift, 90), 6)
    steradians = np.radians(np.ptp(ra)) * np.radians(np.ptp(dec)) * np.cos(np.radians(dec.mean()))
    volumes = steradians * np.diff((edges * _HUBBLE_DISTANCE_MPC) ** 3) / 3
    if not volumes.all():
        return 0
    shell_masses, _ = np.histogram(redshift, edges, weights=masses)
    return float(np.median(shell_masses / volumes) / _MEAN_STELLAR_DENSITY)


def _is_compressed_in_ra(ra: Floats, dec: Floats, redshift: Floats, is_dense: bool) -> bool:
    """Return whether groups, which are round on the sky, are 15 times narrower in RA than Dec."""
    from scipy.spatial import KDTree

    east = (ra - ra.mean()) * np.cos(np.radians(dec))
    window_degrees = np.degrees(0.15 / (np.median(redshift) * _HUBBLE_DISTANCE_MPC))  # 0.15 Mpc

    def count_pairs(scale: float) -> int:
        angles = [east * scale / window_degrees, dec / scale / window_degrees]
        tree = KDTree(np.column_stack([*angles, redshift * LIGHT_KMS / 500]))
        return int(tree.count_neighbors(tree, 1, p=np.inf) - len(ra)) // 2

    square_count, narrow_count = count_pairs(1), count_pairs(np.sqrt(15))  # windows of equal area
    significance = (narrow_count - square_count) / np.sqrt(narrow_count + square_count + 1)
    # Few footprints are elongated in Dec, so such a footprint lowers the threshold.
    is_elongated = np.ptp(dec) > max(3 * np.ptp(ra), 15)
    threshold = (-3 if is_dense else -0.5) if is_elongated else 3
    return bool(significance > threshold)
