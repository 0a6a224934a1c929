"""Mock surveys for training: boxes observed with random depths, limits, errors and completeness."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from halo_rf.catalogs import universes
from halo_rf.catalogs.catalog import POSITION_COLUMNS, Catalog, get_vectors
from halo_rf.config import load_preset
from halo_rf.errors import InputError, Message, Setting
from halo_rf.finder.magnitudes import convert_to_stellar_masses
from halo_rf.finder.survey import Survey, SurveySettings, build_survey, select_usable_rows
from halo_rf.spatial import convert_redshift_to_velocity, convert_velocity_to_redshift
from halo_rf.threads import map_in_threads
from halo_rf.types import Bools, Floats, Ints

_MAX_MASS_LIMIT = 11.3
_HELD_OUT_FRACTION = 0.2  # of the volume of a box or a light cone
_MIN_TRAINING_HALOS = 500
_VOLUME_ERROR_DEX = 0.04  # an observer's error in volume and completeness
_TYPICAL_GALAXY_COUNT = 6500


@dataclass(frozen=True, kw_only=True)
class MockSurvey:
    """A survey, with the true halo of each galaxy."""

    survey: Survey
    central_index: Ints  # of the most massive observed galaxy in the same halo
    log_mhalo: Floats  # NaN if unknown, or excluded from training
    is_held_out: Bools

    @property
    def is_central(self) -> Bools:
        """The mask of the galaxies that are the most massive observed member of their halo."""
        return np.asarray(self.central_index == np.arange(len(self.central_index)))


def find_central_indices(group_id: Ints) -> Ints:
    """Return the first index with each element's `group_id`. A negative ID means no group."""
    _, first_index, inverse = np.unique(group_id, return_index=True, return_inverse=True)
    return np.where(group_id < 0, np.arange(len(group_id)), first_index[inverse])


def generate_universe_survey(index: int, held_out: bool, seed: int = 0) -> MockSurvey:
    """Generate the universe with this `index` and `seed`, and return a random survey of it."""
    rng = np.random.default_rng([seed, index, 1])
    redshift = rng.uniform(0.1, universes.MAX_REDSHIFT) if rng.random() < 0.2 else 0.0
    min_log_mstar = float(
        np.interp(rng.random(), [0, 0.1, 0.7, 1], [universes.MIN_LOG_MSTAR, 8.3, 9.4, 10.6])
    )
    density = np.interp(
        min_log_mstar, universes.LOG_MSTAR_GRID, universes.tabulate_galaxy_density()
    )
    size_mpc = min(np.cbrt(_TYPICAL_GALAXY_COUNT * 10 ** rng.uniform(-0.2, 0.2) / density), 150)
    box_info = universes.build_box_info("universe", max(size_mpc, 50), min_log_mstar)
    contrast = rng.normal(0, 0.22 * (75 / box_info.size_mpc) ** 1.2 / (1 + redshift))
    box = universes.generate_box(box_info, redshift, rng, density_contrast=contrast)
    return observe_box(box, min_log_mstar, np.full(len(box.galaxies), held_out), rng)


def build_training_surveys(catalog: Catalog, seed: int) -> list[MockSurvey]:
    """Return random surveys of a user's boxes or light cone, all with the same held-out region."""
    rng = np.random.default_rng(seed)
    if catalog.kind == "survey":
        return _augment_light_cone(_build_light_cone(catalog), rng)
    if catalog.kind != "boxes" or catalog.origin.magnitudes:
        column_keys = ("ra", "dec", "redshift", "group", "halo_mass")
        settings = Message.join(", ", (Setting(f"dataset.columns.{name}") for name in column_keys))
        raise InputError(
            t"Training the group finder requires the positions, velocities, stellar masses and "
            t"true halos of a simulation's galaxies. Provide a box with stellar masses, or a light "
            t"cone with {settings}."
        )
    _validate_halo_count(len(catalog.halos))
    boxes = catalog.split_boxes()

    def draw_survey(index: int, rng: np.random.Generator) -> MockSurvey:
        box = boxes[index % len(boxes)]
        log_mstar = box.galaxies["log_mstar"].to_numpy()
        min_limit = max(box.info.resolved_above, float(log_mstar.min()), universes.MIN_LOG_MSTAR)
        max_limit = max(min_limit, float(np.sort(log_mstar)[-min(1000, len(log_mstar))]))
        min_log_mstar = min_limit + (max_limit - min_limit) * rng.random() ** 2
        is_held_out = box.galaxies["x_kpc"].to_numpy() < _HELD_OUT_FRACTION * box.extent.size_kpc
        return observe_box(box, min_log_mstar, is_held_out, rng, noise_dex=rng.uniform(0.05, 0.2))

    survey_count = max(120, len(boxes))
    return map_in_threads(draw_survey, range(survey_count), rng.spawn(survey_count))


def _validate_halo_count(halo_count: int) -> None:
    if halo_count < _MIN_TRAINING_HALOS:
        raise InputError(
            f"Training the group finder requires at least {_MIN_TRAINING_HALOS} halos with a mass, "
            f"got {halo_count}. Provide a larger volume, or use the built-in model."
        )


def _build_light_cone(catalog: Catalog) -> MockSurvey:
    if "halo_row" not in catalog.galaxies:
        raise InputError(
            t"Training the group finder on a light cone requires each galaxy's true halo in "
            t"{Setting('dataset.columns.group')}, and that halo's mass in "
            t"{Setting('dataset.columns.halo_mass')}."
        )
    settings = SurveySettings.parse(load_preset("survey", "default"))
    row_indices = select_usable_rows(catalog, universes.MAX_REDSHIFT)
    survey = convert_to_stellar_masses(build_survey(catalog, row_indices, settings)[0])
    central_index = find_central_indices(
        catalog.galaxies["halo_row"].to_numpy()[survey.catalog_row]
    )
    log_mhalo = catalog.galaxies["log_mhalo"].to_numpy()[survey.catalog_row]
    _validate_halo_count(int(np.isfinite(log_mhalo[np.unique(central_index)]).sum()))
    coordinate = survey.direction[central_index, survey.direction.std(axis=0).argmax()]
    return MockSurvey(
        survey=survey,
        central_index=central_index,
        log_mhalo=log_mhalo,
        is_held_out=coordinate < np.quantile(coordinate, _HELD_OUT_FRACTION),
    )


def _augment_light_cone(cone: MockSurvey, rng: np.random.Generator) -> list[MockSurvey]:
    """Return `cone`, and copies with lower completeness and noisier stellar masses."""
    survey, mocks = cone.survey, [cone]
    for _ in range(min(40, 100 * _TYPICAL_GALAXY_COUNT // len(cone.central_index))):
        fraction = 1 - 0.6 * rng.random() ** 2
        log_mstar = rng.normal(survey.log_mstar, rng.uniform(0, 0.1))
        indices = np.flatnonzero(rng.random(len(log_mstar)) < fraction)
        indices = indices[np.argsort(-log_mstar[indices])]
        variant = replace(survey, log_mstar=log_mstar, completeness=fraction * survey.completeness)
        mocks.append(
            MockSurvey(
                survey=variant.select_galaxies(indices),
                central_index=find_central_indices(cone.central_index[indices]),
                log_mhalo=cone.log_mhalo[indices],
                is_held_out=cone.is_held_out[indices],
            )
        )
    return mocks


def observe_box(
    box: Catalog,
    min_log_mstar: float,
    is_held_out: Bools,
    rng: np.random.Generator,
    *,
    noise_dex: float = 0.0,
) -> MockSurvey:
    """Return a survey of one `box` with a random design, and no galaxy below `min_log_mstar`.

    `noise_dex` is the measurement error that is added to the stellar masses.
    """
    redshift, (size_kpc, hubble_kms_kpc, *_) = box.origin.redshift or 0.0, box.extent
    velocity_kms, halo_row = box.require_velocities(), box.find_host_rows()
    position_kpc = get_vectors(box.galaxies, POSITION_COLUMNS)
    size_mpc = size_kpc * (1 + redshift) / 1000
    log_mstar = box.galaxies["log_mstar"].to_numpy() + rng.normal(0, noise_dex, len(halo_row))
    indices = np.flatnonzero(log_mstar > min_log_mstar)
    design = _SurveyDesign.draw_parameters(size_mpc, len(indices), min_log_mstar, rng)

    # Replicate the box along the line of sight, to the depth of the survey.
    axes = rng.permutation(3)
    position = (position_kpc[indices][:, axes] / size_kpc + rng.random(3)) % 1 * size_mpc
    replica_count = int(np.ceil((design.max_depth - design.min_depth) / size_mpc))
    replica_index = np.repeat(np.arange(replica_count), len(indices))
    indices, position = np.tile(indices, replica_count), np.tile(position, (replica_count, 1))
    position += [-size_mpc / 2, -size_mpc / 2, design.min_depth]
    position[:, 2] += replica_index * size_mpc
    is_detected = design.draw_detections(position, log_mstar[indices], rng)
    order = np.flatnonzero(is_detected)[np.argsort(-log_mstar[indices[is_detected]])]
    indices, position = indices[order], position[order]

    true_distance = np.linalg.norm(position, axis=1)
    direction = position / true_distance[:, None]
    velocity = np.einsum("ij,ij->i", velocity_kms[indices][:, axes], direction)
    velocity += rng.normal(0, design.velocity_error, len(indices))
    distance = np.maximum(true_distance + velocity * (1 + redshift) / (1000 * hubble_kms_kpc), 1.0)
    volume = design.compute_vmax(log_mstar[indices]) * 10 ** rng.normal(0, _VOLUME_ERROR_DEX)
    survey = build_box_survey(
        hubble_kms_kpc,
        redshift,
        distance,
        catalog_row=indices,
        direction=direction,
        distance_mpc=distance,
        log_mstar=log_mstar[indices],
        mass_limit=design.compute_threshold(position[:, 2]) + design.limit_margin,
        completeness=design.completeness,
        volume_mpc3=volume if rng.random() < 0.9 else np.nan,
    )

    # A halo that crosses a face of the box becomes two groups, each with the halo's full mass.
    host_id, halo_row = box.galaxies["host_id"].to_numpy()[indices], halo_row[indices]
    has_halo = halo_row >= 0
    offset = position_kpc[box.halos["central_row"].to_numpy()[halo_row]] - position_kpc[indices]
    offset = (offset[:, axes] / size_kpc + 0.5) % 1 * size_mpc - size_mpc / 2
    center = position + offset * has_halo[:, None] + [size_mpc / 2, size_mpc / 2, -design.min_depth]
    periodic_image = ((np.floor(center / size_mpc) + 1) @ [1, 3, 9]).astype(np.int64)
    group_id = host_id * 9 * (replica_count + 2) + periodic_image
    log_mhalo = box.halos["log_mhalo"].to_numpy()[halo_row]
    return MockSurvey(
        survey=survey,
        central_index=find_central_indices(np.where(host_id < 0, -1, group_id)),
        log_mhalo=np.where(has_halo & design.is_interior(position), log_mhalo, np.nan),
        is_held_out=is_held_out[indices],
    )


def build_box_survey(
    hubble_kms_kpc: float,
    redshift: float,
    depth_mpc: Floats,
    magnitudes: bool = False,
    **columns: Any,
) -> Survey:
    """Return a Survey without edges, for galaxies at the redshift-space `depth_mpc` in a box.

    `columns` are the Survey's other per-galaxy fields. A scalar applies to every galaxy.
    """
    from astropy.cosmology import Planck15

    hubble = hubble_kms_kpc * 1000 / (1 + redshift) ** 1.5
    columns |= {"edge_mpc": np.inf, "edge_kms": np.inf}
    columns = {name: x if np.ndim(x) else np.full(len(depth_mpc), x) for name, x in columns.items()}
    return Survey(
        redshift=convert_velocity_to_redshift(
            convert_redshift_to_velocity(redshift) + hubble * depth_mpc
        ),
        area_deg2=None,
        cosmology=Planck15,
        magnitudes=magnitudes,
        **columns,
    )


@dataclass(frozen=True, kw_only=True)
class _SurveyDesign:
    """A survey's geometry in comoving Mpc, and its selection in log stellar mass."""

    min_depth: float
    max_depth: float
    max_width: float
    is_flux_limited: bool  # a cone whose threshold rises with depth; otherwise a uniform cuboid
    min_threshold: float
    threshold_scatter: float  # in stellar mass, at fixed luminosity
    limit_margin: float  # the observer's completeness limit, minus the threshold
    completeness: float
    velocity_error: float

    @classmethod
    def draw_parameters(
        cls, size_mpc: float, galaxy_count: int, min_log_mstar: float, rng: np.random.Generator
    ) -> Self:
        """Draw a design for a box of side `size_mpc` with `galaxy_count` above `min_log_mstar`."""
        side = size_mpc * min(np.cbrt(2 * _TYPICAL_GALAXY_COUNT / max(galaxy_count, 1)), 1)
        is_flux_limited = rng.random() < 0.4
        length = side * (rng.uniform(2, 6) if is_flux_limited else 1)
        threshold_range = min(rng.uniform(0.5, 2.0), max(_MAX_MASS_LIMIT - min_log_mstar, 0.3))
        if is_flux_limited:
            min_depth = length / (10 ** (threshold_range / 2) - 1)
        else:
            min_depth = 10 ** rng.uniform(1.4, 2.3)
        scatter = rng.uniform(0.05, 0.25) * (rng.random() < (0.6 if is_flux_limited else 0.2))
        extra_margin = rng.exponential(0.15) * (rng.random() < 0.3)
        max_width = side * (10 ** rng.uniform(-0.8, 0) if rng.random() < 0.15 else 1)
        margin = scatter * rng.uniform(0.5, 2) + extra_margin
        return cls(
            min_depth=min_depth,
            max_depth=min_depth + length,
            max_width=max_width,
            is_flux_limited=is_flux_limited,
            min_threshold=min_log_mstar + scatter,
            threshold_scatter=scatter,
            limit_margin=margin + rng.normal(0, 0.03) * is_flux_limited,
            completeness=1 - 0.8 * rng.random() ** 2 * (rng.random() < 0.4),
            velocity_error=10 + 90 * rng.random() ** 2.5 if rng.random() < 0.8 else 0,
        )

    def compute_width(self, depth: Floats) -> Floats:
        """Return the side of the survey's square cross-section at `depth`."""
        return np.asarray(self.max_width * (depth / self.max_depth) ** self.is_flux_limited)

    def compute_threshold(self, depth: Floats) -> Floats:
        """Return the log stellar mass at which half of the galaxies at `depth` are detected."""
        increase_dex = 2 * np.log10(depth / self.min_depth) * self.is_flux_limited
        return np.asarray(self.min_threshold + increase_dex)

    def compute_vmax(self, log_mstar: Floats) -> Floats:
        """Return the volume in which each `log_mstar` is above the completeness limit."""
        depth = np.linspace(self.min_depth, self.max_depth, 200)
        length = self.max_depth - self.min_depth
        volume = np.cumsum(self.compute_width(depth) ** 2) * length / len(depth)
        limit = self.compute_threshold(depth)[1:] + self.limit_margin
        return volume[np.searchsorted(limit, log_mstar)]

    def draw_detections(
        self, position: Floats, log_mstar: Floats, rng: np.random.Generator
    ) -> Bools:
        """Return the mask of the galaxies at (n, 3) `position` that the survey observes."""
        depth, transverse = position[:, 2], np.abs(position[:, :2]).max(axis=1)
        is_detected: Bools = (depth < self.max_depth) & (transverse < self.compute_width(depth) / 2)
        noise = rng.normal(0, self.threshold_scatter, len(depth))
        is_detected &= log_mstar + noise > self.compute_threshold(depth)
        is_detected &= rng.random(len(depth)) < self.completeness
        return is_detected

    def is_interior(self, position: Floats) -> Bools:
        """Return the mask of positions away from the edges, whose groups are treated separately."""
        depth, transverse = position[:, 2], np.abs(position[:, :2]).max(axis=1)
        in_depth_range = (depth > self.min_depth + 3) & (depth < self.max_depth - 3)
        return np.asarray(in_depth_range & (transverse < self.compute_width(depth) / 2 - 1))
