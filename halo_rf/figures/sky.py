"""Figures of a survey and its groups."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from halo_rf.cosmology import compute_mass_function
from halo_rf.figures.fits import plot_against_reference
from halo_rf.figures.style import (
    BLUE,
    GREY,
    LOG_MHALO,
    PAGE_WIDTH,
    RED,
    annotate_empty_axes,
    apply_style,
    create_figure,
    format_mass_label,
)
from halo_rf.finder.survey import compute_ra_dec
from halo_rf.models.group_catalog import GroupCatalog
from halo_rf.types import Floats, Ints

_MAX_GALAXIES, _MAX_GROUPS = 20_000, 300  # more markers would only overlap
_SLICE_DEG = 10
_BIN_DEX = 0.25


@apply_style
def plot_sky_map(catalog: GroupCatalog, label: str) -> Figure:
    """Plot the galaxies, the estimated edge of the footprint, and the most massive groups."""
    figure, axes = create_figure(label, width=PAGE_WIDTH, height=4.2)
    survey, groups = catalog.survey, catalog.groups
    ra, dec = compute_ra_dec(survey.direction[_build_subsample_slice(len(survey.direction))])
    cut_ra = _find_ra_cut(ra)
    _draw_galaxies(axes, _unwrap_ra(ra, cut_ra), dec)
    if survey.footprint and len(survey.footprint.segment_centers):
        edge_ra, edge_dec = compute_ra_dec(survey.footprint.segment_centers)
        style = {"color": RED, "markersize": 1, "rasterized": True}
        axes.plot(_unwrap_ra(edge_ra, cut_ra), edge_dec, ".", label="Estimated edge", **style)
        _draw_legend_above(axes)
    x, y = _unwrap_ra(groups["ra"].to_numpy(), cut_ra), groups["dec"].to_numpy()
    _draw_groups(figure, axes, x, y, _mask_fragment_masses(catalog), catalog.halo_mass)
    axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 1.5, 2, 3, 6, 10]))  # these divide 360
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value % 360:g}"))
    axes.invert_xaxis()
    axes.set(xlabel="Right ascension [deg]", ylabel="Declination [deg]")
    return figure


@apply_style
def plot_wedge(catalog: GroupCatalog, label: str) -> Figure:
    """Plot a slice in declination, in comoving coordinates with the observer at the origin."""
    figure, axes = create_figure(label, width=PAGE_WIDTH, height=4.4)
    survey = catalog.survey
    ra, dec = compute_ra_dec(survey.direction[_build_subsample_slice(len(survey.direction))])
    cut_ra, central_dec = _find_ra_cut(ra), np.quantile(dec, 0.5, method="nearest")
    central_ra = np.mean(np.quantile(_unwrap_ra(ra, cut_ra), [0, 1]))
    dec_edges = np.clip(central_dec + _SLICE_DEG * np.array([-0.5, 0.5]), -90, 90)
    is_in_slice = np.digitize(survey.direction[:, 2], np.sin(np.radians(dec_edges))) == 1

    def project_galaxies(indices: Ints) -> tuple[Floats, Floats]:
        ra_offset = _unwrap_ra(compute_ra_dec(survey.direction[indices])[0], cut_ra) - central_ra
        angle = np.radians(ra_offset) * np.cos(np.radians(central_dec))
        distance_mpc = survey.distance_mpc[indices]
        return -distance_mpc * np.sin(angle), distance_mpc * np.cos(angle)

    galaxy_indices, group_mask = np.flatnonzero(is_in_slice), is_in_slice[catalog.central_indices]
    galaxy_indices = galaxy_indices[_build_subsample_slice(len(galaxy_indices))]
    _draw_galaxies(axes, *project_galaxies(galaxy_indices))
    x, y = project_galaxies(catalog.central_indices[group_mask])
    _draw_groups(figure, axes, x, y, _mask_fragment_masses(catalog)[group_mask], catalog.halo_mass)
    if axes.dataLim.width > axes.dataLim.height / 4:  # a pencil beam is unreadable at equal aspect
        axes.set_aspect("equal", adjustable="datalim")
    axes.set(
        xlabel="Transverse distance [comoving Mpc]; east is left",
        ylabel=f"Towards RA {central_ra % 360:.0f}° [comoving Mpc]",
        title=f"Declination {central_dec:.0f}° ± {_SLICE_DEG / 2:g}°",
    )
    return figure


@apply_style
def plot_mass_limit(catalog: GroupCatalog, label: str) -> Figure:
    """Plot stellar mass against redshift, with the completeness limit that the finder used."""
    figure, axes = create_figure(label, width=PAGE_WIDTH * 0.7, height=3.4)
    survey, to_user_units = catalog.survey, catalog.origin.to_user_units
    subsample = _build_subsample_slice(len(survey.redshift))
    redshift = survey.redshift[subsample]
    _draw_galaxies(axes, redshift, to_user_units(survey.log_mstar[subsample]))
    # The limit is drawn as points, since it can differ between patches or between galaxies.
    style = {"color": RED, "markersize": 1.5, "rasterized": True}
    axes.plot(redshift, to_user_units(survey.mass_limit[subsample]), ".", label="Limit", **style)
    axes.yaxis.set_inverted(survey.magnitudes)
    axes.set(xlabel="Redshift", ylabel=format_mass_label(survey.magnitudes))
    _draw_legend_above(axes)
    return figure


@apply_style
def plot_mass_function(catalog: GroupCatalog, label: str) -> Figure:
    """Plot the number density of groups per dex, each weighted by its `p_central`."""
    figure, axes = create_figure(label, width=PAGE_WIDTH * 0.6, height=3.4)
    axes.set(
        xlabel=f"{LOG_MHALO} ({catalog.halo_mass})",
        ylabel=r"d$n$ / d$\log_{10}M$ [Mpc$^{-3}$]",
    )
    survey, centrals = catalog.survey, catalog.central_indices
    log_mhalo = catalog.groups["log_mhalo"].to_numpy()
    p_central = catalog.groups["p_central"].to_numpy()
    weights = p_central / (survey.volume_mpc3[centrals] * survey.completeness[centrals] * _BIN_DEX)
    is_used = survey.is_above_limit[centrals] & np.isfinite(log_mhalo) & (weights > 0)
    if not is_used.any():
        annotate_empty_axes(axes, "The survey's volume is unknown")
        return figure
    log_mhalo, weights, centrals = log_mhalo[is_used], weights[is_used], centrals[is_used]

    first_bin = np.floor(log_mhalo.min() / _BIN_DEX)
    bin_indices = (np.floor(log_mhalo / _BIN_DEX) - first_bin).astype(np.int64)
    density = np.bincount(bin_indices, weights)
    errors = np.sqrt(np.bincount(bin_indices, weights**2))
    centres = (first_bin + np.arange(len(density)) + 0.5) * _BIN_DEX
    is_populated = np.bincount(bin_indices, p_central[is_used]) >= 0.5
    style = {"fmt": "o", "color": BLUE, "label": "Groups, with Poisson errors"}
    axes.errorbar(centres[is_populated], density[is_populated], errors[is_populated], **style)

    redshift = float(np.median(survey.redshift[centrals]))
    grid = np.linspace(centres[0] - _BIN_DEX, centres[-1] + _BIN_DEX, 60)
    theory = compute_mass_function(grid, redshift, catalog.halo_mass)
    axes.plot(grid, theory, color=GREY, label=f"Tinker et al. (2008), $z$ = {redshift:.2f}")
    is_faintest = survey.log_mstar[centrals] < survey.log_mstar[centrals].min() + 0.2
    completeness_limit = np.median(log_mhalo[is_faintest]) + _BIN_DEX
    axes.axvspan(grid[0], completeness_limit, color=GREY, alpha=0.12, lw=0, label="Incomplete")
    axes.set(yscale="log", xlim=grid[[0, -1]], ylim=(density[is_populated].min() / 5, None))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.legend(loc="upper right")
    return figure


def plot_calibration(catalog: GroupCatalog, label: str) -> Figure:
    """Plot the groups' masses against their reference masses."""
    groups = catalog.groups.dropna(subset=["log_mhalo", "log_mhalo_reference"])
    definitions = catalog.prediction.reference.definition, catalog.halo_mass
    reference_masses = groups["log_mhalo_reference"].to_numpy()
    return plot_against_reference(reference_masses, groups, definitions, label)


def _mask_fragment_masses(catalog: GroupCatalog) -> Floats:
    """Return the groups' masses, with NaN for probable fragments of another group's halo."""
    return catalog.groups["log_mhalo"].where(catalog.groups["p_central"] >= 0.5).to_numpy()


def _build_subsample_slice(galaxy_count: int) -> slice:
    """Return a strided slice that selects at most _MAX_GALAXIES of `galaxy_count` rows."""
    return slice(None, None, -(-max(galaxy_count, 1) // _MAX_GALAXIES))


def _find_ra_cut(ra: Floats) -> float:
    """Return the RA at which to cut the map: the middle of the widest gap in `ra`, or else 0."""
    ra = np.sort(ra)
    gaps = np.diff(ra, append=ra[0] + 360)
    return float(ra[gaps.argmax()] + gaps.max() / 2) % 360 if gaps.max() > 10 else 0.0


def _unwrap_ra(ra: Floats, cut_ra: float) -> Floats:
    """Return `ra` in the range from `cut_ra` to `cut_ra` + 360."""
    return (ra - cut_ra) % 360 + cut_ra


def _draw_legend_above(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, markerscale=4)


def _draw_galaxies(axes: Axes, x: Floats, y: Floats) -> None:
    size = float(np.clip(120 / np.sqrt(len(x) + 1), 1, 5))
    axes.plot(x, y, ".", color=GREY, markersize=size, markeredgewidth=0, rasterized=True, zorder=1)


def _draw_groups(
    figure: Figure, axes: Axes, x: Floats, y: Floats, log_mhalo: Floats, definition: str
) -> None:
    """Draw the most massive fifth of the groups, up to _MAX_GROUPS, with a colour bar."""
    indices = np.flatnonzero(np.isfinite(log_mhalo))
    indices = indices[np.argsort(log_mhalo[indices])[-min(_MAX_GROUPS, len(indices) // 5 + 1) :]]
    if not len(indices):
        return
    masses = log_mhalo[indices]
    sizes = 6 + 50 * 10 ** (0.67 * (masses - masses.max()))
    markers = axes.scatter(x[indices], y[indices], sizes, masses, cmap="viridis_r", lw=0, alpha=0.8)
    title = f"{LOG_MHALO} ({definition}) of the top {len(indices)} groups"
    figure.colorbar(markers, ax=axes, label=title, pad=0.015, aspect=30)
