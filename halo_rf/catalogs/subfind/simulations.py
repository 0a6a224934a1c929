"""The public runs, and checks of a box: its run, its completeness and its photometry."""

import math
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halo_rf.catalogs.subfind.datasets import BoxSettings
from halo_rf.errors import InputError, Message, Setting, Text
from halo_rf.types import Floats

_CRITICAL_DENSITY = 27.754e-9  # in the stored units: (1e10 Msun/h) / (kpc/h)³
_RELATIVE_TOLERANCE = 0.02  # the most similar runs, TNG100-1 and Illustris-1, differ by 13%
_PRESETS = {
    "TNG50-1": "tng50",
    "TNG100-1": "tng100",
    "TNG300-1": "tng300",
    "Illustris-1": "illustris",
}
_GROUP_COUNTS_AT_Z0 = {"TNG100-1": 6_291_349}


@dataclass(frozen=True)
class Simulation:
    """A public run, in the stored units."""

    box_size: float
    particle_mass: float  # of dark matter
    particle_count: int | None = None  # None for zooms, which do not fill their box

    def is_consistent(self, box_size: float, particle_mass: float | None) -> bool:
        """Return whether both values are this run's. A `particle_mass` of None matches any."""
        return math.isclose(box_size, self.box_size, rel_tol=_RELATIVE_TOLERANCE) and math.isclose(
            particle_mass or self.particle_mass, self.particle_mass, rel_tol=_RELATIVE_TOLERANCE
        )


def _define_series(
    name: str, box_size: float, particles_per_side: int, omega_dark: float, level_count: int
) -> dict[str, Simulation]:
    """Return the runs of one volume. A level has an eighth of the previous level's particles."""
    total_mass = omega_dark * _CRITICAL_DENSITY * box_size**3
    counts = (particles_per_side**3 // 8**level for level in range(level_count))
    return {
        f"{name}-{level}": Simulation(box_size, total_mass / count, count)
        for level, count in enumerate(counts, start=1)
    }


SIMULATIONS = {
    **_define_series("TNG50", 35_000, 2160, 0.2603, level_count=4),
    **_define_series("TNG100", 75_000, 1820, 0.2603, level_count=3),
    **_define_series("TNG300", 205_000, 2500, 0.2603, level_count=3),
    **_define_series("Illustris", 75_000, 1820, 0.2270, level_count=3),
    "TNG-Cluster": Simulation(680_000, 0.2603 * _CRITICAL_DENSITY * (680_000 / 8192) ** 3),
}


def find_public_run(simulation: str | None) -> str:
    """Return the key in SIMULATIONS for a name such as `tng100-1` or `TNG100-1-excerpt`, or ""."""
    name = f"{simulation}-".lower()
    runs = (run for run in SIMULATIONS if name.startswith((f"{run.lower()}-", f"{run.lower()}_")))
    return next(runs, "")


def validate_simulation_name(box_name: str, box: BoxSettings, box_key: str) -> None:
    """Raise InputError if `box.simulation` is misspelt, or is not the volume of `box_name`.

    A misspelt name would disable the other checks. `box_key` is the config key of `box`.
    """
    run, setting = find_public_run(box.simulation), Setting(f"{box_key}.simulation", box.simulation)
    if box.simulation and not run:
        runs = {name.lower(): name for name in SIMULATIONS}
        if near_matches := get_close_matches(box.simulation.lower(), runs, n=4, cutoff=0.8):
            suggestions = " or ".join(sorted(runs[match] for match in near_matches))
            raise InputError(
                t"{setting} is not a public run, but resembles one. Set it to {suggestions}, or "
                t"set {Setting(setting.key, None)} for a custom run."
            )
    expected = next((name for name, preset in _PRESETS.items() if preset == box_name), None)
    if run and expected and run.rpartition("-")[0] != expected.rpartition("-")[0]:
        hint: Text = t"Set {Setting(setting.key, expected)}."
        if box_key == "dataset":
            hint = _suggest_settings(
                box, SIMULATIONS[expected], run, SIMULATIONS[run].particle_mass
            )
        raise InputError(
            t"{Setting(setting.key)} is {box.simulation}, but the name {box_name} and its mass "
            t"cuts are for {expected}, which is another volume. {hint}"
        )


def estimate_particle_mass(dark_matter_mass: NDArray[Any]) -> float | None:
    """Return the dark-matter particle mass from subhalos' masses, or None if it is indeterminate.

    Every mass is a multiple of it, so it is the smallest difference between two masses. The
    minimum mass is not sufficient, since an excerpt may have no subhalo of one particle.
    """
    masses = np.unique(dark_matter_mass[dark_matter_mass > 0])[:20].astype(float)
    if not len(masses):
        return None
    differences = np.diff(masses, prepend=0)
    step = differences[differences > 1e-5 * masses].min()  # rounding can split one mass into two
    particle_counts = masses / step
    return float(step) if (abs(particle_counts - particle_counts.round()) < 0.05).all() else None


def validate_simulation(
    box: BoxSettings, box_key: str, location: Path, box_size: float, particle_mass: float | None
) -> None:
    """Raise InputError unless `box_size` and `particle_mass` are those of `box.simulation`.

    The message names the catalogue's `location`, and `box_key`, the config key of `box`.
    """
    expected = SIMULATIONS.get(find_public_run(box.simulation))
    if expected is None or expected.is_consistent(box_size, particle_mass):
        return
    runs = [name for name, run in SIMULATIONS.items() if run.is_consistent(box_size, particle_mass)]
    actual_run = runs[0] if len(runs) == 1 else None
    description = _describe_volume(box_size, particle_mass)
    if actual_run:
        description += f", like {actual_run}"
    sentences: list[Text] = [
        t"{location} contains {description}. But {Setting(f'{box_key}.simulation')} is "
        t"{box.simulation}, {_describe_volume(expected.box_size, expected.particle_mass)}, to "
        t"which the mass cuts apply.",
        t"Set {Setting(f'{box_key}.path')} to the output directory of {box.simulation}.",
    ]
    if box_key == "dataset" and box.path and (particle_mass or actual_run in _PRESETS):
        actual_mass = particle_mass or expected.particle_mass
        sentences.append(_suggest_settings(box, expected, actual_run, actual_mass))
    raise InputError(Message.join(" ", sentences))


def _describe_volume(box_size: float, particle_mass: float | None) -> str:
    description = f"a box of {box_size / 1000:g} Mpc/h"
    if particle_mass:
        description += f" with dark-matter particles of {particle_mass * 1e10:.3g} Msun/h"
    return description


def _suggest_settings(
    box: BoxSettings, expected: Simulation, actual_run: str | None, particle_mass: float
) -> Text:
    """Return a hint with settings for `actual_run`, where `box` is configured for `expected`."""
    if actual_run in _PRESETS:
        return t"To use {actual_run}, set {Setting('dataset', _PRESETS[actual_run])}."
    # The stellar mass limit keeps the same number of particles, with no resolution factor.
    min_log_mstar = box.min_log_mstar + math.log10(particle_mass / expected.particle_mass)
    settings = [
        Setting("dataset.simulation", actual_run),
        Setting("dataset.name", (actual_run or "box").lower().replace("-", "_")),
        Setting("dataset.min_log_mstar", round(min_log_mstar, 1)),
        Setting("dataset.mstar_factor", 1),
    ]
    return t"To use {actual_run or 'these files'}, set {Message.join(' ', settings)}."


def is_excerpt(
    simulation: str | None, redshift: float, halo_mass: NDArray[Any], particle_mass: float | None
) -> bool:
    """Return whether a catalogue lacks groups of `simulation`. Masses are in the stored units."""
    run_name, group_count = find_public_run(simulation), len(halo_mass)
    if run_name in _GROUP_COUNTS_AT_Z0 and abs(redshift) < 1e-3:
        return group_count < _GROUP_COUNTS_AT_Z0[run_name]
    # The public runs have about one group per thousand particles, once structure has formed.
    run = SIMULATIONS.get(run_name)
    if run and run.particle_count and redshift < 3 and group_count < run.particle_count / 2000:
        return True
    # Subfind stores groups of a few dozen particles, so a complete catalogue has small groups.
    return bool(particle_mass and halo_mass.min() > 1000 * particle_mass)


def is_stellar_photometry(magnitude: Floats, log_mstar: Floats) -> bool:
    """Return whether the (galaxies,) `magnitude` is plausible for the stellar mass `log_mstar`."""
    if not len(magnitude):
        return False
    # In TNG100, one solar mass of stars has a magnitude of -1 to 8, over all ages and bands.
    unit_mass_magnitude = magnitude + 2.5 * log_mstar
    if np.mean((unit_mass_magnitude > -3) & (unit_mass_magnitude < 10)) < 0.9:
        return False
    # The slope is about -2.5 magnitudes per dex, and is measurable only over a range of masses.
    has_mass_range = len(log_mstar) >= 30 and log_mstar.std() > 0.5
    return not has_mass_range or bool(np.polyfit(log_mstar, magnitude, 1)[0] < -1)


def compute_completeness_limit(
    log_luminosity: Floats, log_mstar: Floats, min_log_mstar: float, removed_luminosity: Floats
) -> float:
    """Return the log luminosity above which `min_log_mstar` removes under 0.1% of galaxies.

    `log_luminosity` and `log_mstar` describe the selected galaxies, and `removed_luminosity` is
    the log luminosity of those below the mass limit. The simulation may resolve none there, so the
    initial limit is a galaxy at `min_log_mstar` with the 99th percentile of luminosity per mass.
    Young dwarfs far below the mass limit can be brighter still, most of all in blue bands, so the
    limit rises until they are rare enough.
    """
    is_near_limit = log_mstar <= max(log_mstar.min() + 0.2, np.quantile(log_mstar, 0.05))
    limit = min_log_mstar + float(np.quantile((log_luminosity - log_mstar)[is_near_limit], 0.99))
    candidates = np.sort(np.append(removed_luminosity[removed_luminosity > limit], limit))
    removed_counts = np.arange(len(candidates))[::-1]
    fainter_counts = np.searchsorted(np.sort(log_luminosity), candidates, side="right")
    selected_counts = len(log_luminosity) - fainter_counts
    return float(candidates[np.argmax(removed_counts <= 1e-3 * selected_counts)])
