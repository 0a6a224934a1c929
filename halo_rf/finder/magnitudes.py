"""Conversion of a survey's absolute magnitudes to stellar masses, by abundance matching."""

from dataclasses import replace

import numpy as np

from halo_rf.catalogs.universes import LOG_MSTAR_GRID, tabulate_galaxy_density
from halo_rf.errors import InputError, Placeholder, Setting
from halo_rf.finder.survey import Survey
from halo_rf.types import Floats

_MIN_GALAXIES = 30


def convert_to_stellar_masses(survey: Survey) -> Survey:
    """Return `survey` with any magnitudes replaced by stellar masses of equal number density."""
    if not survey.magnitudes:
        return survey
    indices = np.flatnonzero(survey.is_above_limit & (survey.volume_mpc3 > 0))
    if len(indices) < _MIN_GALAXIES:
        raise InputError(
            t"Converting magnitudes to stellar masses by number density requires at least "
            t"{_MIN_GALAXIES} galaxies above the limit, got {len(indices)}. Provide stellar masses "
            t"with {Setting('dataset.columns.stellar_mass', Placeholder('COLUMN'))}."
        )
    density = np.cumsum(1 / (survey.volume_mpc3 * survey.completeness)[indices])
    # The density is too noisy at both ends, so those use the offset of the nearest knot.
    knots = np.unique(np.geomspace(10, 0.9 * len(indices), 12).astype(np.int64))[::-1]
    log_luminosity = survey.log_mstar[indices[knots]]
    log_mstar = np.interp(
        -np.log(density[knots]), -np.log(tabulate_galaxy_density()), LOG_MSTAR_GRID
    )

    def convert_values(values: Floats) -> Floats:
        return np.asarray(values + np.interp(values, log_luminosity, log_mstar - log_luminosity))

    return replace(
        survey,
        log_mstar=convert_values(survey.log_mstar),
        mass_limit=convert_values(survey.mass_limit),
        magnitudes=False,
    )
