"""Inputs and training examples for the network that predicts masses of externally defined groups.

It is trained on true halos and on the groups of several finders, without a label for the finder.
Its intervals therefore include the uncertainty about how a catalogue's groups were defined.
"""

import numpy as np

from halo_rf.catalogs.catalog import RADIUS, VELOCITY
from halo_rf.catalogs.members import Members
from halo_rf.catalogs.universes import LOG_MSTAR_GRID, MIN_LOG_MSTAR, tabulate_galaxy_density
from halo_rf.cosmology import compute_circular_velocity_kms, compute_radius_mpc
from halo_rf.finder.mocks import MockSurvey, find_central_indices
from halo_rf.finder.network import compute_sampling_weight, stack_columns
from halo_rf.finder.survey import Survey
from halo_rf.spatial import (
    Floats32,
    Pairs,
    build_sky_index,
    convert_redshift_to_velocity,
    find_pairs,
    join_hosts,
)
from halo_rf.types import Bools, Floats, Ints


def build_group_inputs(members: Members, limit: Floats, redshift: Floats) -> Floats32:
    """Return a row of network inputs for each group. `members` must have no empty group.

    A group's `limit` and `redshift` may be NaN, and `members` may lack radii or velocities.
    """
    has_limit = np.isfinite(limit)
    # Drop the satellites below the training range.
    members = members.drop_satellites_below(np.full(len(members), MIN_LOG_MSTAR))
    log_mstar, central_log_mstar = members.log_mstar, members.rank(1)
    min_log_mstar = log_mstar[members.offsets[1:] - 1]
    effective_limit = np.maximum(np.where(has_limit, limit, min_log_mstar), MIN_LOG_MSTAR)
    one_plus_z = 1 + np.nan_to_num(redshift)
    nan_column = np.full(len(log_mstar), np.nan)
    radius = np.where(members.is_central, np.nan, members.columns.get(RADIUS, nan_column))
    velocity = members.columns.get(VELOCITY, nan_column)
    deviation = velocity - _compute_group_means(members, velocity)[members.group]
    deviation[(members.counts == 1)[members.group]] = np.nan
    mean_radius = _compute_group_means(members, radius)
    mean_speed = _compute_group_means(members, np.abs(deviation))
    return stack_columns(
        np.log(members.counts),
        central_log_mstar,
        *(np.nan_to_num(members.rank(k) - central_log_mstar, nan=-4) for k in (2, 3, 5)),
        np.log10(members.sum(10**log_mstar)),
        *(np.log1p(members.sum(log_mstar > cut)) for cut in (9.0, 9.7, 10.4)),
        np.log1p(members.sum(log_mstar < effective_limit[members.group]) * has_limit),
        min_log_mstar,
        effective_limit,
        has_limit,
        redshift,
        np.isnan(redshift),
        np.log(mean_radius * one_plus_z + 20),
        np.log(_compute_group_means(members, np.sqrt(radius)) * np.sqrt(one_plus_z) + 3),
        np.isnan(mean_radius),
        np.log(mean_speed / np.sqrt(one_plus_z) + 20),
        np.log(_compute_group_means(members, deviation**2) / one_plus_z + 400),
        np.isnan(mean_speed),
    )


def _compute_group_means(members: Members, values: Floats) -> Floats:
    """Return each group's mean of the finite `values`; NaN if it has none."""
    finite_count = members.sum(np.isfinite(values))
    return members.sum(values) / np.where(finite_count > 0, finite_count, np.nan)


def sample_group_examples(
    mock: MockSurvey, max_count: float, rng: np.random.Generator
) -> tuple[Floats32, Floats, Bools]:
    """Run a random finder on `mock`, and sample up to about `max_count` of its groups.

    Returns their network inputs, their true masses and their held-out mask.
    """
    survey = mock.survey
    finders = (_get_true_halos, _find_halo_cores, _find_fof_groups, _find_cylinder_groups)
    central_index = finders[rng.choice(len(finders), p=[0.4, 0.1, 0.3, 0.2])](mock, rng)
    richness = np.bincount(central_index, minlength=len(central_index))
    log_richness = np.log(richness + 1e-9, dtype=np.float32)
    weight = compute_sampling_weight(log_richness * 1.5) * (richness > 0)
    is_sampled = rng.random(len(weight)) < weight * max_count / max(weight.sum(), 1)
    is_sampled &= np.isfinite(mock.log_mhalo)
    centrals, member_indices = np.flatnonzero(is_sampled), np.flatnonzero(is_sampled[central_index])
    group_index = np.searchsorted(centrals, central_index[member_indices])

    def mask_values(values: Floats, keep_probability: float) -> Floats:
        return np.where(rng.random(len(centrals)) < keep_probability, values, np.nan)

    one_plus_z = 1 + survey.redshift[centrals]
    position_factor = mask_values(np.ones(len(centrals)), 0.65)  # NaN masks both columns
    radius_factor = 1000 * mask_values(position_factor, 0.85) / one_plus_z
    velocity_factor = mask_values(position_factor, 0.85) * np.sqrt(one_plus_z)
    separation, velocity = _compute_offsets(survey, member_indices, central_index[member_indices])
    columns = {
        RADIUS: separation * radius_factor[group_index],
        VELOCITY: velocity * velocity_factor[group_index],
    }
    members = Members.from_unsorted(
        len(centrals), group_index, survey.log_mstar[member_indices], columns=columns
    )
    limit = mask_values(rng.normal(survey.mass_limit[centrals], 0.08), 0.7)
    inputs = build_group_inputs(members, limit, mask_values(survey.redshift[centrals], 0.7))
    return inputs, mock.log_mhalo[centrals], mock.is_held_out[centrals]


def _compute_offsets(survey: Survey, indices: Ints, central_index: Ints) -> tuple[Floats, Floats]:
    """Return the projected separations in Mpc and the velocities, relative to `central_index`."""
    chord = np.linalg.norm(survey.direction[indices] - survey.direction[central_index], axis=1)
    velocity = convert_redshift_to_velocity(survey.redshift)
    return chord * survey.distance_mpc[central_index], velocity[indices] - velocity[central_index]


# Each of these finders returns the index of every galaxy's central.


def _get_true_halos(mock: MockSurvey, rng: np.random.Generator) -> Ints:
    return mock.central_index


def _find_halo_cores(mock: MockSurvey, rng: np.random.Generator) -> Ints:
    """Restrict each true halo to its central region, as in catalogues of X-ray groups."""
    indices = np.arange(len(mock.central_index))
    separation = _compute_offsets(mock.survey, indices, mock.central_index)[0]
    is_outside = separation > rng.uniform(0.55, 1) * compute_radius_mpc(mock.log_mhalo)
    return np.where(is_outside, indices, mock.central_index)


def _find_fof_groups(mock: MockSurvey, rng: np.random.Generator) -> Ints:
    """Run friends-of-friends, with linking lengths drawn from the published range."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    limit = mock.survey.mass_limit
    spacing = np.interp(limit, LOG_MSTAR_GRID, tabulate_galaxy_density()) ** (-1 / 3)
    radius = np.minimum(rng.uniform(0.06, 0.14) * spacing, 1.2)
    pairs = _find_survey_pairs(mock.survey, radius, np.minimum(rng.uniform(50, 100) * spacing, 800))
    graph = coo_array((np.ones(len(pairs.host)), (pairs.host, pairs.galaxy)), (len(limit),) * 2)
    return find_central_indices(connected_components(graph, directed=False)[1])


def _find_cylinder_groups(mock: MockSurvey, rng: np.random.Generator) -> Ints:
    """Assign galaxies to more massive ones, within a fixed aperture or an estimated halo."""
    log_mstar = mock.survey.log_mstar
    log_mhalo = np.interp(log_mstar, [7, 10, 10.7, 11.5], [10.4, 11.8, 12.4, 14.2])
    if rng.random() < 0.3:
        log_mhalo = np.where(log_mstar > 10, rng.uniform(12.3, 13.6), log_mhalo)
    radius = rng.uniform(0.8, 1.5) * compute_radius_mpc(log_mhalo)
    max_velocity = rng.uniform(1.3, 2.5) * compute_circular_velocity_kms(log_mhalo)
    pairs = _find_survey_pairs(mock.survey, radius, max_velocity)
    host, _, separation, _ = pairs
    return join_hosts(pairs, 1.01 - separation / radius[host], len(log_mstar), 0.0)


def _find_survey_pairs(survey: Survey, radius: Floats, max_velocity: Floats) -> Pairs:
    velocity = convert_redshift_to_velocity(survey.redshift)
    index = build_sky_index(survey.direction, velocity, survey.distance_mpc)
    return find_pairs(index, radius, max_velocity)
