"""The quantity that a model estimates, and how results are named after it."""

import re
from collections.abc import Mapping

from halo_rf.config import Settings


class Target(Settings):
    """A property of halos. Code uses `log_mhalo` and dex for any target; outputs use these."""

    name: str
    unit: str = ""  # of its errors: "dex" for a logarithm; empty if it has none, or is not known
    label: str = ""  # for an axis, in Matplotlib's mathtext; if empty, `name` is used

    @property
    def is_halo_mass(self) -> bool:
        """Whether this is the paper's target."""
        return self.name == HALO_MASS.name

    def rename(self, column: str) -> str:
        """Return a column's or metric's name for this target, such as `rmse` for `rmse_dex`."""
        if column == HALO_MASS.name:
            return self.name
        return column if self.unit == "dex" else column.removesuffix("_dex")

    def rename_keys[T](self, values: Mapping[str, T]) -> dict[str, T]:
        """Return `values` with each key renamed for this target."""
        return {self.rename(name): value for name, value in values.items()}

    def format_error(self, error: float, decimals: int = 3) -> str:
        """Return `error` with its unit, such as `0.095 dex`."""
        digits = f"{error:.{decimals}f}" if self.unit == "dex" else f"{error:.{decimals + 1}g}"
        return f"{digits} {self.unit}".strip()


HALO_MASS = Target(name="log_mhalo", unit="dex")


def infer_target(name: str) -> Target:
    """Return the halo column `name` as a target, with the unit that `name` implies."""
    if name == HALO_MASS.name:
        return HALO_MASS
    if re.match(r"(log|lg)(\b|_|\d|M|m)", name):
        return Target(name=name, unit="dex")
    return Target(name=name, unit={"kpc": "kpc", "kms": "km/s"}.get(name.rpartition("_")[2], ""))
