"""A survey's stellar mass completeness limit, estimated from its counts.

In each distance shell, the mass distribution is fitted by a Schechter function times a smoothed
step. The step is sharp in a mass-limited survey, and wide in a flux-limited one because of the
scatter in mass-to-light ratio. All shells share the Schechter function, and the likelihood is
conditional on each shell's count, so large-scale structure cancels (Sandage et al. 1979).
"""

from itertools import product

import numpy as np

from halo_rf.types import Floats, Ints

_MIN_GALAXIES = 30  # with fewer, the limit is the minimum mass
_BIN_DEX = 0.02
_SHELL_DEX = 0.04  # in distance; a flux limit changes by twice this
_GALAXIES_PER_SHELL = 200

# The parameter grids of the fit.
_STEP_WIDTHS = (0.001, 0.03, 0.06, 0.1, 0.15, 0.2, 0.26, 0.33)
_COMPLETENESS_FLOORS = (1e-8, 1e-3, 0.03)  # far below the step
_KNEE_OFFSETS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9)  # dex below the 99th percentile of mass
_FAINT_SLOPES = (-1.0, -1.2, -1.4)
_QUENCHED_WEIGHTS = (0.0, 4.0)  # of the second Schechter component

_WIDTHS_ABOVE_STEP = 1.0  # completeness is 84% at the limit, and about 95% averaged above it
_LIMIT_TOLERANCE_DEX = 0.1
_MAX_LIMIT_SLOPE = 2.5  # with log distance; a flux limit has slope 2

_DECLARED_TOLERANCE_DEX = 0.25
_COUNT_WINDOW_DEX = 0.3


def estimate_limit(log_mstar: Floats, log_distance: Floats) -> Floats:
    """Return each galaxy's limit, a non-decreasing function of its log luminosity distance."""
    if len(log_mstar) < _MIN_GALAXIES:
        return np.full(len(log_mstar), log_mstar.min())
    from scipy.optimize import isotonic_regression

    shell_index = _assign_shells(log_distance)
    shell_sizes = np.bincount(shell_index)
    limits = isotonic_regression(_fit_shell_limits(log_mstar, shell_index), weights=shell_sizes).x
    if limits[-1] - limits[0] < _LIMIT_TOLERANCE_DEX:
        mean_limit = np.average(limits, weights=shell_sizes)
        return np.full(len(log_mstar), _snap_to_minimum(mean_limit, log_mstar))
    limits = np.array([_snap_to_minimum(limit, log_mstar) for limit in limits])
    centers = np.bincount(shell_index, log_distance) / shell_sizes
    # Extrapolate over the sparse high-redshift tail of a flux-limited survey.
    outer_shells = slice(-max(2, len(shell_sizes) // 3), None)
    slope = np.polyfit(centers[outer_shells], limits[outer_shells], 1)[0]
    extrapolation = np.clip(slope, 0, _MAX_LIMIT_SLOPE) * np.maximum(log_distance - centers[-1], 0)
    return np.asarray(np.interp(log_distance, centers, limits) + extrapolation)


def find_count_deficit(
    log_mstar: Floats, declared_limit: Floats, estimated_limit: Floats
) -> tuple[int, int] | None:
    """Return the actual and expected counts between the limits, if the deficit is significant.

    A mass function does not decrease towards low mass, so the counts just above `estimated_limit`
    give a lower bound for the counts between `declared_limit` and it.
    """
    gap_dex = estimated_limit - declared_limit
    is_discrepant = gap_dex > _DECLARED_TOLERANCE_DEX
    is_between = (declared_limit <= log_mstar) & (log_mstar < estimated_limit)
    in_window = (estimated_limit <= log_mstar) & (log_mstar < estimated_limit + _COUNT_WINDOW_DEX)
    actual_count = np.count_nonzero(is_discrepant & is_between)
    expected_count = np.sum(gap_dex[is_discrepant & in_window]) / _COUNT_WINDOW_DEX
    is_significant = actual_count + 3 * np.sqrt(expected_count) < expected_count / 2
    return (int(actual_count), round(expected_count)) if is_significant else None


def _assign_shells(log_distance: Floats) -> Ints:
    """Return each galaxy's shell index. Distance bins are merged up to a minimum galaxy count."""
    bin_index = ((log_distance - log_distance.min()) / _SHELL_DEX).astype(np.int64)
    min_size = np.clip(len(bin_index) // 4, _MIN_GALAXIES, _GALAXIES_PER_SHELL)
    shell_by_bin, shell, shell_size, remaining_count = [], 0, 0, len(bin_index)
    for bin_size in np.bincount(bin_index).tolist():
        if shell_size >= min_size and remaining_count >= min_size:
            shell, shell_size = shell + 1, 0
        shell_by_bin.append(shell)
        shell_size, remaining_count = shell_size + bin_size, remaining_count - bin_size
    return np.asarray(np.take(shell_by_bin, bin_index))


def _fit_shell_limits(log_mstar: Floats, shell_index: Ints) -> Floats:
    """Return each shell's limit, by maximum likelihood on a grid of steps and mass functions."""
    from scipy.special import ndtr

    min_mass, max_mass = np.quantile(log_mstar, [0.001, 0.99], method="nearest")
    # The edges are shifted so that no rounded mass equals one.
    edges = np.arange(min_mass - 0.3, max_mass + 0.6, _BIN_DEX) - 1e-6
    centers, bin_count = edges + _BIN_DEX / 2, len(edges)
    bin_index = np.clip((log_mstar - edges[0]) / _BIN_DEX, 0, bin_count - 1).astype(np.int64)
    flat_counts = np.bincount(
        shell_index * bin_count + bin_index, minlength=(shell_index.max() + 1) * bin_count
    )
    counts = flat_counts.reshape(-1, bin_count).astype(float)

    step_grid = np.array(list(product(edges, _STEP_WIDTHS, _COMPLETENESS_FLOORS)))
    step, width, floor = step_grid.T[:, :, None]
    completeness = floor + (1 - floor) * ndtr((centers - step) / width)  # (steps, bins)
    schechter_grid = np.array(list(product(_KNEE_OFFSETS, _FAINT_SLOPES, _QUENCHED_WEIGHTS)))
    knee_offset, slope, quenched_weight = schechter_grid.T[:, :, None]
    x = 10 ** (centers - max_mass + knee_offset)  # M / M*
    # (functions, bins). The constant allows for a few high-mass outliers.
    mass_functions = (x ** (slope + 1) + quenched_weight * x ** (slope + 2)) * np.exp(-x) + 1e-7

    step_term, shell_sizes = counts @ np.log(completeness).T, counts.sum(axis=1, keepdims=True)

    def compute_log_likelihood(mass_function: Floats) -> Floats:  # (shells, steps)
        normalization = shell_sizes * np.log(completeness @ mass_function)
        return np.asarray(step_term + ((counts @ np.log(mass_function))[:, None] - normalization))

    best_function = max(
        mass_functions, key=lambda function: compute_log_likelihood(function).max(axis=1).sum()
    )
    best_steps = compute_log_likelihood(best_function).argmax(axis=1)
    return np.asarray((step + _WIDTHS_ABOVE_STEP * width)[best_steps, 0])


def _snap_to_minimum(limit: float, log_mstar: Floats) -> float:
    """Return the minimum of `log_mstar` if `limit` is close to it, as in a mass-limited survey."""
    minimum = float(log_mstar.min())
    return minimum if limit - minimum < _LIMIT_TOLERANCE_DEX else float(limit)
