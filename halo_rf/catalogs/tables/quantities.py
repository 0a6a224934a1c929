"""Parsing, validation and conversion of the quantities that `dataset.columns` names."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import RADIUS, REDSHIFT, VELOCITY, build_frame
from halo_rf.catalogs.tables import cells, ranges, units
from halo_rf.catalogs.tables.settings import POSITION_KEYS, VELOCITY_KEYS, TableSettings
from halo_rf.catalogs.tables.units import Scale, parse_unit
from halo_rf.constants import LIGHT_KMS
from halo_rf.errors import InputError, Setting
from halo_rf.types import Floats

_MAX_ABSOLUTE_MAGNITUDE = 90  # beyond it is a sentinel, such as 1e37 for a subhalo without stars
_MIN_REDSHIFT = -0.01  # the nearest galaxies are blueshifted
# The name of each converted column, where it differs from its key in `dataset.columns`.
_OUTPUT_NAMES = {
    "stellar_mass": "log_mstar",
    "magnitude": "log_mstar",
    "halo_mass": "log_mhalo",
    "cz": REDSHIFT,
    "radius": RADIUS,
    "velocity": VELOCITY,
}


def convert_columns(columns: Mapping[str, pd.Series], settings: TableSettings) -> pd.DataFrame:
    """Return `columns`, keyed as in `dataset.columns`, in the Catalog's units; NaN if missing.

    Raises InputError if the values of any row, even one that is cut, cannot be in their unit.
    """
    arrays = {key: _convert_column(column, key, settings) for key, column in columns.items()}
    frame = build_frame({_OUTPUT_NAMES.get(key, key): array for key, array in arrays.items()})
    if "ra" in columns:
        ra_column = columns["ra"]
        if not (find_explicit_scale(ra_column, "ra", settings) or cells.is_sexagesimal(ra_column)):
            ranges.validate_degrees(ra_column, frame, settings)
        frame["ra"] %= 360
    return frame


def _get_quantity(key: str, settings: TableSettings) -> str:
    """Return what the column `key` measures: a key of `dataset.units`, magnitude or redshift."""
    if key in ("mass_limit", "central_mass"):
        return settings.columns.rank_key
    if key in ("radius", *POSITION_KEYS):
        return "length"
    return "velocity" if key in ("cz", *VELOCITY_KEYS) else key


def _convert_column(column: pd.Series, key: str, settings: TableSettings) -> Floats:
    """Return `column` in log Msun, kpc, km/s or degrees; cz as a redshift."""
    quantity = _get_quantity(key, settings)
    if quantity == "magnitude" or quantity in ranges.MAX_LOG_MASS:
        return _convert_masses(column, key, settings)
    if key in ("ra", "dec") and cells.is_sexagesimal(column):
        in_hours = key == "ra" and settings.units.ra != "deg"
        values = cells.parse_sexagesimal(column, in_hours=in_hours)
    else:
        values = cells.parse_measurements(column, settings.sentinels)
        if key != "redshift":
            scale = _resolve_scale(column, values, quantity, settings)
            values = scale.to_linear(values, settings.h)
    if key in ("cz", "redshift"):
        ranges.validate_redshifts(column, values, key)
        values = values / LIGHT_KMS if key == "cz" else values
        return np.where(values < _MIN_REDSHIFT, np.nan, values)
    if key in ("ra", "dec"):
        ranges.validate_angles(column, values, 360 if key == "ra" else 90)
    return values.clip(-90, 90) if key == "dec" else values


def _convert_masses(column: pd.Series, key: str, settings: TableSettings) -> Floats:
    """Return a `column` of masses in log Msun, or one of magnitudes as `log_mstar`."""
    quantity = _get_quantity(key, settings)
    values = cells.mask_sentinels(cells.parse_numbers(column), settings.sentinels)
    if quantity == "magnitude":
        values[(values == 0) | (np.abs(values) >= _MAX_ABSOLUTE_MAGNITUDE)] = np.nan
    else:
        values[values <= 0] = np.nan
    if key != "central_mass":
        ranges.validate_not_empty(column, values, key)
    if quantity == "magnitude":
        ranges.validate_magnitudes(column, values, settings)
        return convert_magnitudes(values, settings)
    scale = _resolve_scale(column, values, quantity, settings)
    ranges.validate_masses(column, values, quantity, scale, settings)
    return scale.to_log(values, settings.h)


def convert_magnitudes(magnitudes: Floats, settings: TableSettings) -> Floats:
    """Return the table's `magnitudes` as `log_mstar`, which is -0.4 M."""
    return (magnitudes + settings.five_log_h) / -2.5


def _resolve_scale(
    column: pd.Series, values: Floats, quantity: str, settings: TableSettings
) -> Scale:
    """Return the unit of the `values` in `column`: the declared one, the file's, or the default.

    Raises InputError if the declared unit and the file's differ.
    """
    key, declared_unit = f"dataset.units.{quantity}", getattr(settings.units, quantity)
    scale = parse_unit(declared_unit or units.DEFAULT_UNITS[quantity], quantity)
    assert scale  # validated with the settings
    file_unit = column.attrs["unit"] if settings.file_units else None
    file_scale = parse_unit(file_unit, quantity) if file_unit else None
    # No range check can detect a wrong unit of length, so that unit must be parsed.
    is_required = quantity == "length" and not declared_unit
    if file_unit and not file_scale and (is_required or units.has_dimension(file_unit)):
        raise InputError(
            t"{cells.describe_column(column)} has the unit {file_unit} in the file, which cannot "
            t"be converted to {units.STANDARD_UNITS[quantity]}. Name another column, or set "
            t"{Setting('dataset.file_units', False)} and declare the unit in {Setting(key)}."
        )
    # Files often label logarithms as Msun, and put brackets around linear units.
    if file_scale and quantity in ranges.MAX_LOG_MASS and file_scale.factor == 1:
        _, median, _ = ranges.summarize_values(values)
        file_scale = replace(file_scale, is_log=median < ranges.MAX_LOG_MASS[quantity])
    elif file_scale and str(file_unit).startswith("[") and quantity != "length":
        file_scale = replace(file_scale, is_log=False)
    if declared_unit and file_scale not in (None, scale):
        raise InputError(
            t"{cells.describe_column(column)} has the unit {file_unit} in the file, which "
            t"contradicts {Setting(key, declared_unit)}. Set {Setting(key, None)} to use the "
            t"file's unit, or {Setting('dataset.file_units', False)} if the file is wrong."
        )
    scale = file_scale or scale
    if scale.h_power and not settings.h:
        raise InputError(
            t"{cells.describe_column(column)} is in {declared_unit or file_unit}, which needs the "
            t"catalogue's Hubble parameter: set it, as in {Setting('dataset.h', 0.7)}."
        )
    return scale


def find_explicit_scale(column: pd.Series, quantity: str, settings: TableSettings) -> Scale | None:
    """Return the unit that the settings or else the file give for `column`, or None."""
    file_unit = column.attrs["unit"] if settings.file_units else None
    unit = getattr(settings.units, quantity) or file_unit
    return parse_unit(unit, quantity) if unit else None


def validate_h_is_used(columns: Mapping[str, pd.Series], settings: TableSettings) -> None:
    """Raise InputError if `settings.h` converts none of `columns`, which would go unnoticed."""
    if settings.h is None or settings.box_size or settings.definitions.magnitudes.endswith("_h"):
        return
    for key in columns.keys() & {"stellar_mass", "halo_mass", "radius"}:
        scale = find_explicit_scale(columns[key], _get_quantity(key, settings), settings)
        if scale and scale.h_power:
            return
    raise InputError(
        t"{Setting('dataset.h', settings.h)} has no effect, because no column is declared to "
        t"depend on h. Declare those that do, as in "
        t"{Setting('dataset.units.stellar_mass', 'log_msun_h')}, "
        t"{Setting('dataset.units.halo_mass', 'log_msun_h')} or "
        t"{Setting('dataset.definitions.magnitudes', 'ab_h')}. If none does, set "
        t"{Setting('dataset.h', None)}."
    )
