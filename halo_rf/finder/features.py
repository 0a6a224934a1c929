"""Network inputs that describe a galaxy's selection, its neighbours and its probable members.

Stored networks depend on the values and the order of these columns.
"""

import numpy as np

from halo_rf.catalogs.universes import MIN_LOG_MSTAR
from halo_rf.finder.network import stack_columns
from halo_rf.finder.survey import Survey
from halo_rf.spatial import Floats32, Pairs, SkyIndex, sum_in_cylinders
from halo_rf.threads import map_in_threads, split_rows
from halo_rf.types import Bools, Floats

SELECTION_NOISE = (0.1, 0.4, 0.5, 0.4)  # training noise for the columns of the selection features


def build_selection_features(survey: Survey) -> Floats32:
    """Return (galaxies, 4): effective limit, completeness, redshift, and the limit's offset."""
    limit = np.maximum(survey.mass_limit, MIN_LOG_MSTAR)
    # Galaxies below a conservative limit are counted too, so measure how far they extend.
    excess = np.maximum(survey.log_mstar - limit, -1.5)[survey.log_mstar >= MIN_LOG_MSTAR]
    offset = float(np.quantile(excess, 0.1)) if len(excess) >= 30 else 0.1
    return stack_columns(limit + offset, survey.completeness, survey.redshift, offset)


def build_cylinder_features(survey: Survey, index: SkyIndex) -> Floats32:
    """Return each galaxy's stellar mass, and four statistics of its neighbours in each cylinder.

    They are the count, the total and the maximum stellar mass, and the rms velocity.
    """
    mstar, weight = _compute_masses_and_weights(survey)
    sums = sum_in_cylinders(index, mstar, weight)

    def build_chunk(chunk: slice) -> Floats32:
        neighbour_count, total_mstar, max_mstar, squared_velocity = np.moveaxis(sums[chunk], 2, 0)
        galaxy_mstar = mstar[chunk, None].astype(np.float32)
        return stack_columns(
            survey.log_mstar[chunk],
            np.log1p(neighbour_count),
            np.log1p(total_mstar / galaxy_mstar),
            np.log(max_mstar / galaxy_mstar + 0.01),
            np.sqrt(squared_velocity / (neighbour_count + 0.5)),
        )

    return np.concatenate(map_in_threads(build_chunk, split_rows(len(sums))))


def build_member_features(
    survey: Survey, pairs: Pairs, probability: Floats
) -> tuple[Floats32, Floats, Floats]:
    """Return statistics of each galaxy's members, weighted by the membership `probability`.

    Also returns each group's mean direction, and its mean velocity relative to its host.
    """
    host, galaxy, separation, velocity = pairs
    mstar, galaxy_weight = _compute_masses_and_weights(survey)
    # Most galaxies have no member, so sum only over the hosts. All others share one last row.
    is_host = np.bincount(host, minlength=len(mstar)) > 0
    host_indices = np.append(np.flatnonzero(is_host), 0)
    row_index = np.where(is_host, np.cumsum(is_host) - 1, len(host_indices) - 1)
    pair_row, pair_weight = row_index[host], probability * galaxy_weight[galaxy]

    def sum_members(values: Floats | Bools | float) -> Floats:
        sums = np.bincount(pair_row, pair_weight * values, len(host_indices))
        return np.asarray(sums, dtype=np.float64)

    richness, mass_ratio = sum_members(1), mstar[galaxy] / mstar[host]
    offset = survey.direction.take(galaxy, axis=0) - survey.direction.take(host, axis=0)
    mean_offset = np.column_stack([sum_members(axis) / (richness + 1) for axis in offset.T])
    mean_velocity, smoothed_richness = sum_members(velocity) / (richness + 1), richness + 0.3
    features = stack_columns(
        np.log1p(richness),
        np.log1p(sum_members(mass_ratio)),
        np.log1p(sum_members(survey.log_mstar[galaxy] > 10)),
        np.log1p(sum_members(np.sqrt(mass_ratio))),
        np.log1p(sum_members(probability)),
        np.log(sum_members(np.abs(velocity - mean_velocity[pair_row])) / smoothed_richness + 30),
        np.log(sum_members(velocity**2) / smoothed_richness + 900),
        np.log(sum_members(separation) / smoothed_richness + 0.03),
        np.log(sum_members(np.sqrt(separation)) / smoothed_richness + 0.1),
        np.log(np.linalg.norm(mean_offset, axis=1) * survey.distance_mpc[host_indices] + 0.02),
        np.log(np.abs(mean_velocity) + 20),
    )
    mean_direction = survey.direction + mean_offset.take(row_index, axis=0)
    return features.take(row_index, axis=0), mean_direction, mean_velocity[row_index]


def _compute_masses_and_weights(survey: Survey) -> tuple[Floats, Floats]:
    """Return the stellar masses in 10^10 Msun, and the inverse-completeness weights."""
    weight = (survey.log_mstar >= MIN_LOG_MSTAR) / survey.completeness
    return 10 ** (survey.log_mstar - 10), weight
