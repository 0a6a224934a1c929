"""The Catalog of a periodic simulation box that is given as a table of galaxies."""

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import (
    POSITION_COLUMNS,
    UNSPECIFIED,
    VELOCITY_COLUMNS,
    BoxInfo,
    Catalog,
    CutFlow,
    build_frame,
    get_extra_columns,
    get_vectors,
    split_vectors,
)
from halo_rf.catalogs.tables.cells import describe_column
from halo_rf.catalogs.tables.ids import take_rows
from halo_rf.catalogs.tables.quantities import find_explicit_scale
from halo_rf.catalogs.tables.settings import COLUMN, POSITION_KEYS, VELOCITY_KEYS, TableSettings
from halo_rf.errors import InputError, Setting
from halo_rf.types import Bools, Floats, Ints

_GRAVITY = 4.30091e-6  # kpc (km/s)^2 / Msun
_PLANCK_H = 0.6774
_MAX_SPAN_RATIO = 1.01  # rounding may put a position just outside the box


def build_box(
    groups: Catalog,
    values: pd.DataFrame,
    x_column: pd.Series,
    galaxy_cuts: CutFlow,
    halo_cuts: CutFlow,
    settings: TableSettings,
) -> Catalog:
    """Return a Catalog of kind `boxes`, and add its cuts to `galaxy_cuts` and `halo_cuts`.

    `groups` has every row of the table, and `values` their converted positions and velocities.
    `x_column` has the unit of the positions.
    """
    if not settings.columns.halo_mass or settings.definitions.halo_mass == UNSPECIFIED:
        raise InputError(
            t"A box needs halo masses and their definition, to compute radii. Set "
            t"{Setting('dataset.columns.halo_mass', COLUMN)}, and "
            t"{Setting('dataset.definitions.halo_mass')} to 200m, 200c, 500c or vir."
        )
    halo_rows, log_mstar = (groups.galaxies[name].to_numpy() for name in ("halo_row", "log_mstar"))
    log_mhalo = groups.halos["log_mhalo"].to_numpy()
    position, size_kpc = _wrap_positions(get_vectors(values, POSITION_KEYS), x_column, settings)
    galaxy_cuts.apply_cut(np.isfinite(position.sum(axis=1)), "no position")
    velocity = get_vectors(values, VELOCITY_KEYS) if "vx" in values else None
    if velocity is not None:
        _cut_missing_velocities(velocity, galaxy_cuts, x_column.attrs["table_label"], settings)
    galaxy_mask = galaxy_cuts.mask
    central_rows = _find_central_rows(groups, galaxy_mask)
    halo_cuts.apply_cut(np.isfinite(log_mhalo), "no halo mass")
    halo_cuts.apply_cut(central_rows >= 0, "no usable central")
    hubble_kms_kpc, radius_kpc = _compute_hubble_and_radii(log_mhalo, settings)
    source = groups.origin.source
    if velocity is not None:
        dispersion = np.sqrt(_GRAVITY * 10**log_mhalo / (2 * radius_kpc))
        is_drawn = _draw_missing_velocities(velocity, halo_rows, central_rows, dispersion)
        if drawn_count := np.count_nonzero(is_drawn & galaxy_mask):
            source += f", with {drawn_count:,} velocities drawn"

    ids = groups.halos["id"].to_numpy()
    ids = ids if ids.dtype == np.int64 else np.arange(len(ids))
    galaxies = build_frame(
        {
            "log_mstar": log_mstar,
            **split_vectors(position, POSITION_COLUMNS),
            **split_vectors(velocity, VELOCITY_COLUMNS),
            "host_id": take_rows(ids, halo_rows, -1),
        },
        get_extra_columns(groups.galaxies),
    )
    halos = build_frame(
        {
            "id": ids,
            "log_mhalo": log_mhalo,
            "radius_kpc": radius_kpc,
            **split_vectors(position[central_rows], POSITION_COLUMNS),
            "central_row": (np.cumsum(galaxy_mask) - 1)[central_rows],
        },
        get_extra_columns(groups.halos),
    )
    mass_limits = groups.halos["mass_limit"].dropna()
    min_log_mstar = float(mass_limits.max() if len(mass_limits) else log_mstar[galaxy_mask].min())
    redshift = settings.redshift or 0
    info = BoxInfo(
        name=settings.name,
        size_mpc=size_kpc * (1 + redshift) / 1000,  # comoving
        min_log_mstar=min_log_mstar,
        min_log_mhalo=settings.min_log_mhalo or 0,
        mstar_factor=1,
        resolved_above=min_log_mstar,
    )
    update = {"boxes": (info,), "source": source, "redshift": redshift}
    box = (galaxies[galaxy_mask], halos[halo_cuts.mask].sort_values("id"), size_kpc, hubble_kms_kpc)
    return Catalog.from_boxes(groups.origin.model_copy(update=update), [box], galaxy_cuts.cuts)


def _wrap_positions(
    position: Floats, x_column: pd.Series, settings: TableSettings
) -> tuple[Floats, float]:
    """Return the comoving `position` wrapped into the box, and its size, in physical kpc."""
    if not (scale := find_explicit_scale(x_column, "length", settings)):
        raise InputError(
            t"{describe_column(x_column)} has no unit. Set {Setting('dataset.units.length')} to "
            t"the unit of the comoving positions and of {Setting('dataset.box_size')}, such as "
            t"mpc, or kpc_h with {Setting('dataset.h')}."
        )
    unit_kpc = scale.to_linear(np.ones(1), settings.h)[0]
    size_kpc = unit_kpc * (settings.box_size or 0)
    span_kpc = np.nanmax(position) - np.nanmin(position)
    if not size_kpc / 2 < span_kpc < size_kpc * _MAX_SPAN_RATIO:
        raise InputError(
            t"The positions in {x_column.attrs['table_label']} span {span_kpc / unit_kpc:g}, so "
            t"they do not fill a periodic box of {Setting('dataset.box_size', settings.box_size)}. "
            t"Set it to the box's side length, in the unit of the positions."
        )
    expansion = 1 + (settings.redshift or 0)
    size_kpc /= expansion
    # The modulo is applied twice, because -1e-20 % size_kpc rounds to size_kpc.
    return position / expansion % size_kpc % size_kpc, float(size_kpc)


def _cut_missing_velocities(
    velocity: Floats, galaxy_cuts: CutFlow, table_label: str, settings: TableSettings
) -> None:
    """Reject or cut the galaxies with no `velocity`, as `settings.blank_velocities` specifies."""
    has_velocity = np.isfinite(velocity.sum(axis=1))
    missing_count = np.count_nonzero(galaxy_cuts.mask & ~has_velocity)
    if missing_count and settings.blank_velocities == "refuse":
        raise InputError(
            t"{missing_count:,} of {galaxy_cuts.mask.sum():,} galaxies in {table_label} have no "
            t"velocity, which redshift space needs. "
            t"Set {Setting('dataset.blank_velocities', 'draw')} to draw it from the halo's "
            t"dispersion, or {Setting('dataset.blank_velocities', 'drop')} to remove them."
        )
    if settings.blank_velocities == "drop":
        galaxy_cuts.apply_cut(has_velocity, "no velocity")


def _find_central_rows(groups: Catalog, galaxy_mask: Bools) -> Ints:
    """Return the row of each halo's marked central, or else most massive galaxy; -1 if none."""
    galaxies = groups.galaxies
    is_eligible = galaxy_mask & (galaxies["halo_row"] >= 0) & galaxies.get("is_central", True)
    central_rows = galaxies["log_mstar"][is_eligible].groupby(galaxies["halo_row"]).idxmax()
    return central_rows.reindex(groups.halos.index, fill_value=-1).to_numpy(np.int64)


def _compute_hubble_and_radii(log_mhalo: Floats, settings: TableSettings) -> tuple[float, Floats]:
    """Return H(z) in km/s/kpc and the halos' physical radii in kpc, in a flat universe."""
    matter_density = settings.omega_m * (1 + (settings.redshift or 0)) ** 3
    e_squared = matter_density + 1 - settings.omega_m  # (H(z) / H0)^2
    hubble = 0.1 * (settings.h or _PLANCK_H) * e_squared**0.5
    omega_offset = matter_density / e_squared - 1  # Omega_m(z) - 1
    overdensities = {  # relative to the critical density
        "200c": 200,
        "500c": 500,
        "200m": 200 * matter_density / e_squared,
        "vir": 18 * np.pi**2 + 82 * omega_offset - 39 * omega_offset**2,  # Bryan & Norman 1998
    }
    overdensity = overdensities[settings.definitions.halo_mass]
    return hubble, np.cbrt(2 * _GRAVITY * 10**log_mhalo / (overdensity * hubble**2))


def _draw_missing_velocities(
    velocity: Floats, halo_rows: Ints, central_rows: Ints, dispersion: Floats
) -> Bools:
    """Fill the missing rows of `velocity` in place, and return a mask of them.

    A filled value is the halo's mean velocity, or zero. A satellite also gets a normal deviate
    with its halo's `dispersion`.
    """
    is_missing: Bools = ~np.isfinite(velocity.sum(axis=1))
    missing_halo_rows = halo_rows[is_missing]
    halo_means = pd.DataFrame(velocity).groupby(halo_rows).mean().drop(-1, errors="ignore")
    is_satellite = take_rows(central_rows, missing_halo_rows, -1) != np.flatnonzero(is_missing)
    scale = np.nan_to_num(take_rows(dispersion, missing_halo_rows)) * is_satellite
    deviates = np.random.default_rng(0).normal(size=(len(scale), 3)) * scale[:, None]
    velocity[is_missing] = halo_means.reindex(missing_halo_rows).fillna(0).to_numpy() + deviates
    return is_missing
