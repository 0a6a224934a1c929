"""A family of generated universes, with a random galaxy-halo relation in each (docs/finder.md).

Lengths are comoving Mpc and masses are log10 M200m, except in the Catalogs that are returned.
Changing a value or the order of random draws changes the built-in model's training data: run
`make weights` afterwards.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import Field

from halo_rf import cosmology
from halo_rf.catalogs.catalog import (
    POSITION_COLUMNS,
    VELOCITY_COLUMNS,
    BoxInfo,
    Catalog,
    Definitions,
    Origin,
    RequiredData,
    build_frame,
    split_vectors,
    wrap_positions,
)
from halo_rf.config import Count, Seed, Settings
from halo_rf.cosmology import (
    GRID_STEP_DEX,
    LOG_MHALO_GRID,
    compute_circular_velocity_kms,
    compute_nfw_enclosed_mass,
    compute_radius_mpc,
)
from halo_rf.types import Bools, Floats, HaloMass, Ints, Progress, ignore_progress

MAX_REDSHIFT = 1.0
MIN_LOG_MSTAR = 7.0
LOG_MSTAR_GRID = np.linspace(5.0, 12.6, 153)
_CELL_MPC, _MAX_CELLS_PER_SIDE = 2.5, 48
# Halos that formed early have more stellar mass, and subhalos formed earlier than the average halo.
_SUBHALO_AGE_OFFSET = 1.2  # standard deviations
_INFALL_RADIUS = 5.0  # outer radius of a halo's infall region, in R200m


class Universes(Settings):
    """`conf/dataset/universes.yaml`."""

    kind: Literal["universes"]
    seed: Seed
    count: Count = Field(le=1000)
    size_mpc: float = Field(ge=30, le=400)
    redshift: float = Field(ge=0, le=MAX_REDSHIFT)
    min_log_mstar: float = Field(ge=MIN_LOG_MSTAR, le=11)
    min_log_mhalo: float = Field(ge=9, le=16)


@dataclass(frozen=True, kw_only=True)
class UniverseParameters:
    """The parameters that vary between universes. Offsets and scatters are in dex."""

    sigma8_ratio: float  # relative to Planck
    mhalo_offset: float  # of all halos: feedback expels gas, and Omega_m is uncertain
    infall_mass_ratio: float  # mass of a halo's infalling neighbours, relative to its mass
    infall_speed_ratio: float  # their speed, relative to the typical value
    # The stellar mass function, which sets stellar masses by abundance matching.
    mstar_offset: float
    density_offset: float
    faint_slope: float
    # Above the break, the stellar mass of centrals is a power law in halo mass.
    log_break_mass: float
    high_mass_slope: float
    mstar_scatter: float  # includes measurement error
    assembly_scatter: float  # in the halo mass that enters abundance matching
    outlier_fraction: float  # of galaxies, which lie far below the relation
    # Satellite count: richness × (host / 10^13)^richness_slope × (10^11 / subhalo)^subhalo_slope.
    richness: float
    richness_slope: float
    subhalo_slope: float
    subhalo_cutoff: float  # subhalo-to-host mass ratio
    richness_scatter: float
    satellite_offset: float  # in stellar mass, from a central of the same peak halo mass
    concentration: float  # of the satellites' NFW profile, relative to R200m
    mass_segregation: float  # slope of log concentration with log stellar mass
    extent: float  # of a halo, in R200m: small for spherical overdensity, large for FoF
    extent_slope: float  # increase of log extent per dex of decreasing halo mass
    extent_scatter: float  # between directions: 0 for a sphere
    elongation: float
    velocity_bias: float
    dispersion_slope: float  # negative logarithmic slope of velocity dispersion with radius
    central_velocity_bias: float  # velocity dispersion of centrals, relative to satellites

    @classmethod
    def draw_from_prior(cls, rng: np.random.Generator) -> Self:
        """Draw from priors that are intended to be wider than the observational uncertainty."""
        return cls(
            sigma8_ratio=rng.uniform(0.92, 1.1),
            mhalo_offset=rng.uniform(-0.01, 0.08),
            infall_mass_ratio=rng.uniform(0.7, 1.6),
            infall_speed_ratio=rng.uniform(0.7, 1.25),
            mstar_offset=rng.normal(0.02, 0.13),
            density_offset=rng.normal(0.05, 0.07),
            faint_slope=rng.normal(-1.45, 0.1),
            log_break_mass=rng.uniform(12.0, 12.7),
            high_mass_slope=rng.uniform(0.25, 0.75),
            mstar_scatter=rng.uniform(0.1, 0.22),
            assembly_scatter=rng.uniform(0.0, 0.27),
            outlier_fraction=0.06 * rng.random() ** 2,
            richness=10 ** rng.normal(0.77, 0.11),
            richness_slope=rng.uniform(0.82, 1.02),
            subhalo_slope=rng.uniform(0.7, 0.95),
            subhalo_cutoff=10 ** rng.uniform(-0.6, 0.0),
            richness_scatter=rng.uniform(0.02, 0.14),
            satellite_offset=rng.normal(0, 0.07),
            concentration=10 ** rng.triangular(0.45, 0.9, 1.25),
            mass_segregation=rng.uniform(0, 0.25),
            extent=rng.triangular(0.7, 0.87, 1.35),
            extent_slope=0.1 * rng.random() ** 1.5,
            extent_scatter=0.25 * rng.random(),
            elongation=rng.uniform(0, 0.7),
            velocity_bias=rng.uniform(0.82, 1.1),
            dispersion_slope=rng.uniform(0, 0.25),
            central_velocity_bias=rng.uniform(0, 0.3),
        )

    def compute_extent(self, log_mhalo: Floats) -> Floats:
        """Return the outer radius of halos of mass `log_mhalo`, in R200m."""
        return np.asarray(self.extent * 10 ** (self.extent_slope * (13.3 - log_mhalo)))

    def compute_subhalo_mass_function(self, log_mhost: Floats, log_msubhalo: Floats) -> Floats:
        """Return the mean number of subhalos per dex of peak mass, before `subhalo_cutoff`."""
        host_term = self.richness_slope * (log_mhost - 13)
        exponent = host_term - self.subhalo_slope * (log_msubhalo - 11)
        return np.asarray(self.richness * self.subhalo_slope * np.log(10) * 10**exponent)

    def compute_survival_fraction(self, log_mass_ratio: Floats) -> Floats:
        """Return the fraction of subhalos that have not merged, by subhalo-to-host mass ratio."""
        return np.exp(-((10**log_mass_ratio / self.subhalo_cutoff) ** 2))


@dataclass(frozen=True)
class _Halos:
    """The halos of a box, in descending order of mass."""

    log_mhalo: Floats
    position: Floats  # (n, 3)
    velocity: Floats  # (n, 3), in units of √(1 + z) km/s
    major_axis: Floats  # (n, 3), unit vectors


def generate_universes(
    dataset: Universes, requirements: RequiredData, progress: Progress = ignore_progress
) -> Catalog:
    """Return `dataset.count` boxes, with independent parameters."""
    boxes = []
    for index in range(dataset.count):
        progress("Generating universes", index, dataset.count)
        info = build_box_info(
            f"universe_{index + 1}", dataset.size_mpc, dataset.min_log_mstar, dataset.min_log_mhalo
        )
        rng = np.random.default_rng([dataset.seed, index])
        boxes.append(generate_box(info, dataset.redshift, rng, requirements.halo_mass))
    progress("Generating universes", dataset.count, dataset.count)
    return Catalog.from_boxes(
        boxes[0].origin.model_copy(update={"boxes": tuple(box.info for box in boxes)}),
        [
            (box.galaxies, box.halos, box.extent.size_kpc, box.extent.hubble_kms_kpc)
            for box in boxes
        ],
    )


def build_box_info(
    name: str, size_mpc: float, min_log_mstar: float, min_log_mhalo: float = 9.0
) -> BoxInfo:
    """Return the metadata of a box that is complete above `min_log_mstar`."""
    return BoxInfo(
        name=name,
        size_mpc=size_mpc,
        min_log_mstar=min_log_mstar,
        min_log_mhalo=min_log_mhalo,
        mstar_factor=1.0,
        resolved_above=min_log_mstar,
    )


def tabulate_galaxy_density(faint_slope: float = -1.47) -> Floats:
    """Return the number of galaxies per Mpc³ above each mass of LOG_MSTAR_GRID.

    The stellar mass function is the local double Schechter function of Baldry et al. (2012).
    """
    x = 10 ** (LOG_MSTAR_GRID - 10.66)
    power_laws = 3.96e-3 * x**0.65 + 0.79e-3 * x ** (faint_slope + 1)
    density_per_dex = np.log(10) * np.exp(-x) * power_laws
    return compute_tail_sums(density_per_dex) * float(LOG_MSTAR_GRID[1] - LOG_MSTAR_GRID[0])


def compute_tail_sums(values: Floats) -> Floats:
    """Return `values[i] / 2 + sum(values[i + 1:])` for every index i."""
    return np.cumsum(values[::-1])[::-1] - values / 2


def generate_box(
    info: BoxInfo,
    redshift: float,
    rng: np.random.Generator,
    definition: HaloMass = "200m",
    density_contrast: float = 0.0,
) -> Catalog:
    """Return one box with random parameters, complete above `info.min_log_mstar`.

    `density_contrast` is the mean overdensity of the box, which models cosmic variance.
    """
    parameters, size_mpc = UniverseParameters.draw_from_prior(rng), info.size_mpc
    mass_function = cosmology.tabulate_mass_function(redshift, parameters.sigma8_ratio)
    median_log_mstar = _match_abundances(parameters, mass_function, redshift)
    # A less massive halo would need a deviation of over 2σ to exceed `min_log_mstar`.
    min_median = info.min_log_mstar - 1.4 * parameters.mstar_scatter
    min_log_mhalo = float(np.interp(min_median, median_log_mstar, LOG_MHALO_GRID))
    min_log_mhalo -= 1.8 * parameters.assembly_scatter

    bias = cosmology.compute_halo_bias(LOG_MHALO_GRID, redshift)
    mass_function *= np.exp(density_contrast * np.minimum(bias, 3))
    halos = _draw_halos(parameters, mass_function, min_log_mhalo, size_mpc, redshift, rng)
    _add_infall(parameters, halos, size_mpc, rng)
    parent_index = _merge_overlapping_halos(parameters, halos, size_mpc, rng)
    halo_index, log_mstar = _draw_galaxies(parameters, halos, median_log_mstar, min_log_mhalo, rng)

    resolved_indices = np.flatnonzero(log_mstar > info.min_log_mstar)
    halo_index, log_mstar = halo_index[resolved_indices], log_mstar[resolved_indices]
    is_satellite = resolved_indices >= len(parent_index)
    offset, velocity = _draw_orbits(parameters, halos, halo_index, is_satellite, log_mstar, rng)
    host_id = parent_index[halo_index]
    # A halo whose central is unresolved is centred on its first resolved galaxy.
    halo_id, central_row = np.unique(host_id, return_index=True)
    resolved_centrals = np.flatnonzero(resolved_indices == host_id)
    central_row[np.searchsorted(halo_id, host_id[resolved_centrals])] = resolved_centrals

    # Some halos have lost mass since their galaxies formed.
    mass_loss = rng.exponential(0.025, len(halo_id))
    log_m200m = halos.log_mhalo[halo_id] + parameters.mhalo_offset + 0.025 - mass_loss
    log_mhalo = cosmology.convert_mass(log_m200m, redshift, "200m", definition)
    kpc_per_mpc = 1000 / (1 + redshift)  # physical per comoving
    size_kpc = size_mpc * kpc_per_mpc
    position_kpc = wrap_positions((halos.position[halo_index] + offset) * kpc_per_mpc, size_kpc)
    velocity_kms = (halos.velocity[halo_index] + velocity) * np.sqrt(1 + redshift)
    galaxy_columns = {
        "log_mstar": log_mstar,
        **split_vectors(position_kpc, POSITION_COLUMNS),
        **split_vectors(velocity_kms, VELOCITY_COLUMNS),
        "host_id": host_id,
    }
    halo_columns = {
        "id": halo_id,
        "log_mhalo": log_mhalo,
        "radius_kpc": compute_radius_mpc(log_mhalo, redshift, definition) * kpc_per_mpc,
        **split_vectors(position_kpc[central_row], POSITION_COLUMNS),
        "central_row": central_row,
    }
    origin = Origin(
        name="universes",
        is_mock=True,
        redshift=redshift,
        definitions=Definitions(halo_mass=definition),
        boxes=(info,),
        source="a family of halo models",
    )
    hubble_kms_kpc = cosmology.compute_hubble_kms_mpc(redshift) / 1000
    return Catalog.from_boxes(
        origin, [(build_frame(galaxy_columns), build_frame(halo_columns), size_kpc, hubble_kms_kpc)]
    )


def _match_abundances(
    parameters: UniverseParameters, mass_function: Floats, redshift: float
) -> Floats:
    """Return the median log stellar mass of a halo or subhalo at each mass of LOG_MHALO_GRID."""
    log_mhost, log_msubhalo = LOG_MHALO_GRID[:, None], LOG_MHALO_GRID[None, :]
    subhalos = parameters.compute_subhalo_mass_function(log_mhost, log_msubhalo)
    subhalos *= parameters.compute_survival_fraction(log_msubhalo - log_mhost)
    subhalos *= 10 ** (parameters.subhalo_slope * _SUBHALO_AGE_OFFSET * parameters.assembly_scatter)
    total_per_dex = mass_function + mass_function @ subhalos * GRID_STEP_DEX
    halo_density = compute_tail_sums(total_per_dex) * GRID_STEP_DEX
    # Eddington bias: scatter raises the cumulative counts of a declining mass function.
    halo_density *= np.exp((0.9 * np.log(10) * parameters.assembly_scatter) ** 2 / 2)
    log_galaxy_density = np.log10(tabulate_galaxy_density(parameters.faint_slope))
    log_galaxy_density += parameters.density_offset - 0.3 * redshift
    log_mstar = np.interp(-np.log10(halo_density), -log_galaxy_density, LOG_MSTAR_GRID)
    log_mstar += parameters.mstar_offset
    power_law_weight = 1 / (1 + np.exp((parameters.log_break_mass - LOG_MHALO_GRID[1:]) / 0.15))
    increments = (1 - power_law_weight) * np.diff(log_mstar)
    increments += power_law_weight * parameters.high_mass_slope * GRID_STEP_DEX
    return np.asarray(log_mstar[0] + np.concatenate([[0], np.cumsum(increments)]))


def _draw_halos(
    parameters: UniverseParameters,
    mass_function: Floats,
    min_log_mhalo: float,
    size_mpc: float,
    redshift: float,
    rng: np.random.Generator,
) -> _Halos:
    """Draw halos as biased tracers of a Gaussian field, with Zel'dovich displacements."""
    from scipy.ndimage import map_coordinates

    log_density = np.log(compute_tail_sums(mass_function) * GRID_STEP_DEX)
    total_density = np.exp(np.interp(min_log_mhalo, LOG_MHALO_GRID, log_density))
    halo_count = rng.poisson(total_density * size_mpc**3)
    sampled_log_density = np.log(np.sort(1 - rng.random(halo_count)) * total_density)
    log_mhalo = np.interp(-sampled_log_density, -log_density, LOG_MHALO_GRID)

    cells_per_side = min(4 * round(size_mpc / _CELL_MPC / 4), _MAX_CELLS_PER_SIDE)
    contrast, displacement_fields = _draw_linear_field(
        parameters, size_mpc, cells_per_side, redshift, rng
    )
    cell_index = np.empty(halo_count, dtype=np.int64)
    mass_bin = np.floor(log_mhalo * 2) / 2 + 0.25
    for bin_center in np.unique(mass_bin):
        halo_indices = np.flatnonzero(mass_bin == bin_center)
        # The displacement contributes one unit of bias. The cap limits the clusters in one cell.
        lagrangian_bias = cosmology.compute_halo_bias(bin_center, redshift) - 1
        cdf = np.cumsum(np.exp(np.minimum(lagrangian_bias * contrast, 3.0), dtype=np.float64))
        cell_index[halo_indices] = np.searchsorted(cdf, rng.random(len(halo_indices)) * cdf[-1])
    cell_position = np.array(np.unravel_index(cell_index, contrast.shape))
    grid_position = cell_position + rng.uniform(-0.5, 0.5, (3, halo_count))
    displacement = np.column_stack(
        [
            map_coordinates(field, grid_position, order=1, mode="grid-wrap")
            for field in displacement_fields
        ]
    )
    growth_rate = cosmology.compute_omega_matter(redshift) ** 0.55
    hubble = cosmology.compute_hubble_kms_mpc(redshift)
    velocity = displacement * growth_rate * hubble / (1 + redshift) ** 1.5
    velocity += rng.normal(0, 30, (halo_count, 3))
    position = grid_position.T * size_mpc / cells_per_side + displacement
    return _Halos(log_mhalo, position, velocity, _draw_directions(halo_count, rng))


def _draw_linear_field(
    parameters: UniverseParameters,
    size_mpc: float,
    cells_per_side: int,
    redshift: float,
    rng: np.random.Generator,
) -> tuple[Floats, list[Floats]]:
    """Return a Gaussian density contrast smoothed over 4 Mpc, and its three displacement fields."""
    from scipy import fft

    theory = cosmology.compute_linear_theory()
    k = 2 * np.pi * fft.fftfreq(cells_per_side, size_mpc / cells_per_side)
    k_axes = np.meshgrid(k, k, np.abs(k[: cells_per_side // 2 + 1]), indexing="ij", sparse=True)
    k_squared = k_axes[0] ** 2 + k_axes[1] ** 2 + k_axes[2] ** 2
    k_squared[0, 0, 0] = np.inf
    power = np.interp(np.sqrt(k_squared), theory.wavenumber, theory.power, right=0)
    power *= (cells_per_side / size_mpc) ** 3
    modes = fft.rfftn(rng.standard_normal((cells_per_side,) * 3, dtype=np.float32))
    modes *= np.sqrt(power) * parameters.sigma8_ratio * theory.interpolate_growth(redshift)
    # Smoothing prevents shell crossing, which would displace halos out of the filaments.
    potential = modes * np.exp(-k_squared * 1.5**2 / 2) / k_squared
    contrast = fft.irfftn(modes * np.exp(-k_squared * 4.0**2 / 2))
    return contrast, [fft.irfftn(1j * k_axis * potential) for k_axis in k_axes]


def _add_infall(
    parameters: UniverseParameters, halos: _Halos, size_mpc: float, rng: np.random.Generator
) -> None:
    """Move a random subset of `halos` into the infall regions of more massive ones, in place.

    The Zel'dovich approximation underpopulates those regions, the main source of interlopers.
    """
    cumulative_mass = np.concatenate([[0], np.cumsum(10**halos.log_mhalo)])
    candidate_mass = cumulative_mass[np.searchsorted(-halos.log_mhalo, -halos.log_mhalo - 0.05)]
    box_mass = cosmology.MATTER_DENSITY * size_mpc**3
    probability = parameters.infall_mass_ratio * candidate_mass / box_mass
    infall_index = np.flatnonzero(rng.random(len(probability)) < probability)
    sampled_mass = rng.random(len(infall_index)) * candidate_mass[infall_index]
    target_index = np.searchsorted(cumulative_mass, sampled_mass, "right") - 1

    inner_radius = min(parameters.extent, 1)
    radius_fraction = rng.random((len(infall_index), 1)) ** 1.1
    radius = inner_radius + (_INFALL_RADIUS - inner_radius) * radius_fraction
    direction = _draw_on_ellipsoids(halos.major_axis[target_index], 2 * parameters.elongation, rng)
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    offset = direction * radius * compute_radius_mpc(halos.log_mhalo[target_index])[:, None]
    random_velocity = rng.standard_normal(offset.shape) * 0.38 / np.sqrt(radius)
    velocity = parameters.infall_speed_ratio * (random_velocity - 0.42 * direction)
    velocity *= compute_circular_velocity_kms(halos.log_mhalo[target_index])[:, None]
    for _ in range(5):  # a target halo may itself be infalling
        halos.position[infall_index] = halos.position[target_index] + offset
        halos.velocity[infall_index] = halos.velocity[target_index] + velocity


def _merge_overlapping_halos(
    parameters: UniverseParameters, halos: _Halos, size_mpc: float, rng: np.random.Generator
) -> Ints:
    """Return each halo's parent index: the most massive halo that contains it, or itself.

    Redraws `halos.velocity` for the halos in a parent's core.
    """
    from scipy.spatial import KDTree

    position = wrap_positions(halos.position.copy(), size_mpc)
    candidate_index = np.flatnonzero(halos.log_mhalo > halos.log_mhalo.min(initial=16) + 0.7)
    log_mhost = halos.log_mhalo[candidate_index]
    radius = parameters.compute_extent(log_mhost) * compute_radius_mpc(log_mhost)
    tree = KDTree(position, boxsize=size_mpc, balanced_tree=False, compact_nodes=False)
    search_radius = radius * 10 ** (1.5 * parameters.extent_scatter)
    neighbor_lists = tree.query_ball_point(position[candidate_index], search_radius)
    host_index = np.repeat(candidate_index, [len(neighbors) for neighbors in neighbor_lists])
    neighbor_index = np.concatenate([[], *neighbor_lists]).astype(np.int64)
    offset = position[neighbor_index] - position[host_index]
    offset = (offset + size_mpc / 2) % size_mpc - size_mpc / 2
    separation = np.linalg.norm(offset, axis=1)
    radius_factor = np.maximum(10 ** rng.normal(0, parameters.extent_scatter, len(host_index)), 0.7)
    is_inside = (host_index < neighbor_index) & (separation < radius[host_index] * radius_factor)

    parent_index = np.arange(len(position))
    np.minimum.at(parent_index, neighbor_index[is_inside], host_index[is_inside])
    while (parent_index != parent_index[parent_index]).any():
        parent_index = parent_index[parent_index]
    is_in_core = is_inside & (separation < 0.7 * radius[host_index])
    host_index, neighbor_index = host_index[is_in_core], neighbor_index[is_in_core]
    dispersion = 0.6 * compute_circular_velocity_kms(halos.log_mhalo[host_index])[:, None]
    halos.velocity[neighbor_index] = rng.normal(halos.velocity[host_index], dispersion)
    return parent_index


def _draw_galaxies(
    parameters: UniverseParameters,
    halos: _Halos,
    median_log_mstar: Floats,
    min_log_mhalo: float,
    rng: np.random.Generator,
) -> tuple[Ints, Floats]:
    """Return each galaxy's halo index and log stellar mass: all centrals, then all satellites."""
    halo_count = len(halos.log_mhalo)
    # In standard deviations. Late-forming halos have more satellites and less massive centrals.
    formation_time = rng.standard_normal(halo_count)
    min_log_msubhalo = min_log_mhalo - _SUBHALO_AGE_OFFSET * parameters.assembly_scatter
    host_index, log_msubhalo = _draw_subhalos(
        parameters, halos.log_mhalo, formation_time, min_log_msubhalo, rng
    )
    halo_index = np.concatenate([np.arange(halo_count), host_index])
    galaxy_count = len(halo_index)
    age = rng.standard_normal(galaxy_count)
    age[halo_count:] += _SUBHALO_AGE_OFFSET
    age[:halo_count] = 0.92 * age[:halo_count] - 0.4 * formation_time
    log_mass = np.concatenate([halos.log_mhalo, log_msubhalo]) + parameters.assembly_scatter * age
    median = np.interp(log_mass, LOG_MHALO_GRID, median_log_mstar)
    log_mstar = rng.normal(median, parameters.mstar_scatter)
    is_outlier = rng.random(galaxy_count) < parameters.outlier_fraction
    log_mstar -= is_outlier * rng.exponential(0.6, galaxy_count)
    log_mstar[halo_count:] += parameters.satellite_offset
    return halo_index, log_mstar


def _draw_subhalos(
    parameters: UniverseParameters,
    log_mhalo: Floats,
    formation_time: Floats,
    min_log_msubhalo: float,
    rng: np.random.Generator,
) -> tuple[Ints, Floats]:
    """Return the host index and log peak mass of every subhalo above `min_log_msubhalo`."""
    rate = parameters.subhalo_slope * np.log(10)
    dn_dlogm = parameters.compute_subhalo_mass_function(log_mhalo, np.asarray(min_log_msubhalo))
    counts = rng.poisson(dn_dlogm / rate * 10 ** (parameters.richness_scatter * formation_time))
    host_index = np.repeat(np.arange(len(counts)), counts)
    log_msubhalo = min_log_msubhalo + rng.exponential(1 / rate, len(host_index))
    survival_fraction = parameters.compute_survival_fraction(log_msubhalo - log_mhalo[host_index])
    survival_mask = rng.random(len(host_index)) < survival_fraction
    return host_index[survival_mask], log_msubhalo[survival_mask]


def _draw_orbits(
    parameters: UniverseParameters,
    halos: _Halos,
    halo_index: Ints,
    is_satellite: Bools,
    log_mstar: Floats,
    rng: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Return the (galaxies, 3) positions and velocities, relative to each galaxy's halo."""
    log_mhalo = halos.log_mhalo[halo_index]
    halo_noise = rng.standard_normal((2, len(halos.log_mhalo)))[:, halo_index]
    log_factor = 0.15 * halo_noise[0] - 0.08 * (log_mhalo - 13)
    log_factor += parameters.mass_segregation * (log_mstar - 10)
    concentration = parameters.concentration * 10**log_factor
    total_mass = compute_nfw_enclosed_mass(concentration * parameters.compute_extent(log_mhalo))
    enclosed_mass = rng.random(len(halo_index)) * total_mass
    x = np.geomspace(1e-3, 1e3, 200)
    radius = np.interp(enclosed_mass, compute_nfw_enclosed_mass(x), x) / concentration  # in R200m
    offset = _draw_on_ellipsoids(halos.major_axis[halo_index], parameters.elongation, rng)
    offset *= (radius * compute_radius_mpc(log_mhalo) * is_satellite)[:, None]

    profile = (np.maximum(radius, 0.15) / 0.4) ** -parameters.dispersion_slope
    profile = np.where(is_satellite, profile, parameters.central_velocity_bias)
    dispersion = 0.69 * parameters.velocity_bias * compute_circular_velocity_kms(log_mhalo)
    dispersion *= 10 ** (0.04 * halo_noise[1]) * profile
    return offset, rng.standard_normal(offset.shape) * dispersion[:, None]


def _draw_directions(count: int, rng: np.random.Generator) -> Floats:
    vectors = rng.standard_normal((count, 3))
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _draw_on_ellipsoids(major_axis: Floats, elongation: float, rng: np.random.Generator) -> Floats:
    """Return a random point for each `major_axis`, on an ellipsoid of the unit sphere's volume."""
    points = _draw_directions(len(major_axis), rng)
    points += elongation * major_axis * np.einsum("ij,ij->i", points, major_axis)[:, None]
    return np.asarray(points / np.cbrt(1 + elongation))
