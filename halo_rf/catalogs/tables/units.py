"""Parsing of unit strings such as `1e10_msun_h`, with astropy."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from halo_rf.types import Floats

# For each key of `dataset.units`: the unit that values are converted to.
STANDARD_UNITS = {
    "stellar_mass": "Msun",
    "halo_mass": "Msun",
    "length": "kpc",
    "velocity": "km/s",
    "ra": "deg",
    "dec": "deg",
}
# The unit that applies if neither the settings nor the file state one.
DEFAULT_UNITS = STANDARD_UNITS | {"stellar_mass": "log_msun", "halo_mass": "log_msun"}
# Translate `log_msun`, `1e10_msun_h` and `log10(Msun/littleh)` to astropy's syntax.
_SUBSTITUTIONS = (
    (r"(?i)m_?s(un|ol)", "Msun"),
    (r"^(degree|radian)s$", r"\1"),
    (r"\bmpc", "Mpc"),
    (r"_h(2?)$", r"/h\1"),
    (r"littleh", "h"),
    (r"^log(?:10)?(?:[_ ]|(?=M))(.+)", r"dex(\1)"),
    (r"^log(?:10)?\(", "dex("),
    (r"(?<=\d)_", " "),
)


@dataclass(frozen=True)
class Scale:
    """A unit of `factor` × h^`h_power` standard units, or the logarithm of that."""

    factor: float
    h_power: float = 0
    is_log: bool = False

    def to_linear(self, values: Floats, h: float | None) -> Floats:
        """Return `values` in the standard unit."""
        return (10**values if self.is_log else values) * self.compute_factor(h)

    def to_log(self, values: Floats, h: float | None) -> Floats:
        """Return log10 of `values` in the standard unit."""
        log_values = values if self.is_log else np.log10(values)
        offset = np.log10(self.compute_factor(h))
        return log_values + offset if offset else log_values

    def compute_factor(self, h: float | None) -> float:
        """Return the size of this unit in standard units, for the Hubble parameter `h`."""
        return float(self.factor * (h or 1) ** self.h_power)


@cache
def parse_unit(text: str, quantity: str) -> Scale | None:
    """Return the unit in `text`, or None if it is not a unit of `quantity` in `STANDARD_UNITS`."""
    if text == DEFAULT_UNITS[quantity]:  # avoids importing astropy
        return Scale(1, is_log=text.startswith("log"))
    from astropy import units as u

    if quantity == "ra" and text in ("h", "hour", "hours", "h:m:s"):
        text = "hourangle"
    unit, is_log = _parse_astropy_unit(text)
    # astropy parses the h of Msun/h as an hour.
    h_power = dict(zip(unit.bases, unit.powers, strict=True)).get(u.hour, 0)
    unit = unit / u.hour**h_power
    if not unit.is_equivalent(STANDARD_UNITS[quantity]):
        return None
    return Scale(float(f"{unit.to(STANDARD_UNITS[quantity]):.15g}"), float(h_power), is_log)


def has_dimension(text: str) -> bool:
    """Return whether astropy parses `text` as a unit that is not dimensionless."""
    return bool(_parse_astropy_unit(text)[0].bases)


def _parse_astropy_unit(text: str) -> tuple[Any, bool]:
    """Return the physical unit in `text` (dimensionless if none), and whether it is logarithmic."""
    from astropy import units as u

    for pattern, replacement in _SUBSTITUTIONS:
        text = re.sub(pattern, replacement, text.strip())
    for unit_format in ("generic", "cds"):
        with suppress(ValueError, TypeError), warnings.catch_warnings(action="ignore"):
            unit = u.Unit(text, format=unit_format)
            if isinstance(unit, u.DexUnit):
                return unit.physical_unit, True
            if isinstance(unit, u.UnitBase) and unit != u.dex:
                return unit, False
    return u.one, False
