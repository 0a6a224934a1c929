"""The built-in group finder: its scores on surveys with known halos, and its speed against Nessie.

The scores require HALO_RF_TEST_DATA. Those surveys informed the priors of the generated universes.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd

import halo_rf
from benchmarks import harness
from benchmarks.harness import print_measurement, print_target
from halo_rf.catalogs import universes
from halo_rf.catalogs.catalog import POSITION_COLUMNS, get_vectors
from halo_rf.cosmology import COSMOLOGY
from halo_rf.finder.survey import compute_ra_dec

SURVEYS = {
    "tng100": (["tng100"], "200c"),
    "four mocks": ([f"eco-mock-{number}" for number in (1, 2, 3, 4)], "200m"),
    "sage": (["sage"], "200c"),
}
MAX_ERROR = {"tng100": 0.315, "four mocks": 0.335}  # SAGE is reported without a target
OBSERVED_COLUMNS = ["ra", "dec", "cz", "log_mstar"]
GROUPS_ARGUMENTS = ("groups", "dataset=table", "dataset.columns.stellar_mass=log_mstar")
NESSIE_SCRIPT = """
import sys, numpy as np, pandas as pd
from nessie import FlatCosmology, RedshiftCatalog
from nessie.helper_funcs import create_density_function_be93
table, cosmology = pd.read_csv(sys.argv[1]), FlatCosmology(0.6774, 0.3089)
z = table["cz"].to_numpy() / 299792.458
density = create_density_function_be93(z, float(sys.argv[2]), cosmology)
catalog = RedshiftCatalog(table["ra"].to_numpy(), table["dec"].to_numpy(), z, density, cosmology)
catalog.set_completeness()
catalog.run_fof(b0=0.05, r0=18)
"""


def apply_flux_limit(table: pd.DataFrame) -> pd.DataFrame:
    """Apply a mass cut that scales as a flux limit, and is 10^10 Msun at the maximum `cz`."""
    return table[table["log_mstar"] > 10 + 2 * np.log10(table["cz"] / table["cz"].max())]


def mark_centrals(table: pd.DataFrame, group_column: str) -> pd.Series:
    """Return whether each galaxy is the most massive of its group."""
    sorted_table = table.sort_values(["log_mstar", "cz"], ascending=[False, True])
    return ~sorted_table[group_column].duplicated().reindex(table.index)


def run_finder(table: pd.DataFrame, halo_mass: str) -> pd.DataFrame:
    """Return the scored galaxies of `table`, with the finder's output columns."""
    result = halo_rf.find_groups(
        table[OBSERVED_COLUMNS], halo_mass=halo_mass, columns={"stellar_mass": "log_mstar"}
    )
    table = pd.concat([table.reset_index(drop=True), result.galaxies], axis=1)
    for source, column in (("true", "true_halo"), ("peer", "peer_group"), ("finder", "group_id")):
        table[f"{source}_central"] = mark_centrals(table, column)
    return table[table["scored"] == 1].assign(is_flagged=result.is_out_of_distribution)


def predict_groups(
    table: pd.DataFrame, group_column: str, halo_mass: str, use_positions: bool
) -> pd.DataFrame:
    """Return the scored centrals of the groups in `group_column`, with the output of `predict`."""
    columns = {"group": group_column, "stellar_mass": "log_mstar"}
    columns |= {name: name for name in ("ra", "dec", "cz") if use_positions}
    catalog = halo_rf.load_catalog(table[list(columns.values())], columns=columns)
    masses = halo_rf.predict(None, catalog, halo_mass=halo_mass).set_index("halo_id")
    centrals = table[mark_centrals(table, group_column) & (table["scored"] == 1)]
    return centrals.join(masses, on=group_column)


def compute_coverage(groups: pd.DataFrame) -> tuple[float, float]:
    """Return the percentages of true masses within the 68% and the 95% intervals."""
    coverage68, coverage95 = (
        groups["true_log_mhalo"].between(groups[f"lo{n}"], groups[f"hi{n}"]).mean()
        for n in (68, 95)
    )
    return 100 * coverage68, 100 * coverage95


def compute_half_width(groups: pd.DataFrame) -> float:
    return float((groups["hi68"] - groups["lo68"]).median() / 2)


def score_finder(name: str, tables: list[pd.DataFrame], halo_mass: str) -> None:
    def report_metric(label: str, value: float, **target: float) -> None:
        if name in MAX_ERROR:
            print_target(label, value, **target)
        else:
            print_measurement(f"{label}: {value:.3g}")

    galaxies = pd.concat([run_finder(table, halo_mass) for table in tables], ignore_index=True)
    flux_limited = pd.concat(
        [run_finder(apply_flux_limit(table), halo_mass) for table in tables], ignore_index=True
    )
    peer_error = (galaxies["peer_log_mhalo"] - galaxies["true_log_mhalo"]).abs().mean()
    peer_percent = 100 * (galaxies["peer_central"] != galaxies["true_central"]).mean()
    print_measurement(
        f"{name}: Tinker's finder has {peer_error:.3f} dex and {peer_percent:.1f}% wrong centrals"
    )
    error = (galaxies["log_mhalo"] - galaxies["true_log_mhalo"]).abs().mean()
    report_metric("  error, dex", error, at_most=MAX_ERROR.get(name, 0))
    percent = 100 * (galaxies["finder_central"] != galaxies["true_central"]).mean()
    report_metric("  wrong centrals, %", percent, at_most=11.5)
    report_metric("  with a mass, %", 100 * galaxies["log_mhalo"].notna().mean(), at_least=95)

    groups = galaxies[galaxies["finder_central"]]
    coverage68, coverage95 = compute_coverage(groups)
    report_metric("  coverage of the 68% interval, %", coverage68, at_least=60)
    if name in MAX_ERROR:
        print_target("  overcoverage of the 68% interval, %", coverage68, at_most=78)
    report_metric("  coverage of the 95% interval, %", coverage95, at_least=90)
    print_measurement(f"  median half-width {compute_half_width(groups):.2f} dex")
    print_measurement(f"  out of distribution: {'yes' if galaxies['is_flagged'].any() else 'no'}")
    tercile = pd.qcut(groups["log_mhalo"], 3, labels=["low third", "middle third", "high third"])
    subsets = dict(list(groups.groupby(tercile)))
    subsets["above 12.5"] = groups[groups["log_mhalo"] > 12.5]
    subsets["flux-limited"] = flux_limited[flux_limited["finder_central"]]
    coverages = {label: compute_coverage(subset) for label, subset in subsets.items()}
    print_measurement(
        "  " + ", ".join(f"{label} {p68:.0f}/{p95:.0f}" for label, (p68, p95) in coverages.items())
    )
    coverage68, coverage95 = np.min(list(coverages.values()), axis=0)
    report_metric("  minimum 68% coverage of these subsets", coverage68, at_least=55)
    report_metric("  minimum 95% coverage of these subsets", coverage95, at_least=85)


def score_predict(name: str, tables: list[pd.DataFrame], halo_mass: str) -> None:
    for group_column, use_positions in product(("true_halo", "peer_group"), (True, False)):
        groups = pd.concat(
            [predict_groups(table, group_column, halo_mass, use_positions) for table in tables]
        )
        (coverage68, coverage95), width = compute_coverage(groups), compute_half_width(groups)
        percent = 100 * groups["log_mhalo"].notna().mean()
        error = (groups["log_mhalo"] - groups["true_log_mhalo"]).abs().mean()
        line = (
            f"  predict by {group_column} {'with' if use_positions else 'without'} positions: "
            f"{percent:.0f}% with a mass, error {error:.2f}, coverage "
            f"{coverage68:.0f}/{coverage95:.0f}, half-width {width:.2f}"
        )
        if group_column == "true_halo" and name in MAX_ERROR:
            is_met = percent >= 90 and coverage68 >= 60 and coverage95 >= 90 and width < 0.35
            line += f" (targets 90, 60/90, 0.35: {'met' if is_met else 'MISSED'})"
        print_measurement(line)


def score_surveys() -> None:
    if not (data_directory := os.environ.get("HALO_RF_TEST_DATA")):
        print_measurement("scores skipped: HALO_RF_TEST_DATA is not set")
        return
    for name, (stems, halo_mass) in SURVEYS.items():
        tables = [pd.read_csv(Path(data_directory, "sky", f"{stem}.csv.gz")) for stem in stems]
        score_finder(name, tables, halo_mass)
        score_predict(name, tables, halo_mass)


def generate_large_survey(galaxy_count: int) -> tuple[pd.DataFrame, float]:
    """Return a spherical cap to z = 0.08 with `galaxy_count` galaxies, and its sky fraction."""
    rng, size, depth = np.random.default_rng(0), 180.0, 360.0
    box = universes.generate_box(universes.build_box_info("large", size, 9.0), 0.0, rng)
    shifts = size * np.array(list(product(range(-2, 2), repeat=3)))
    position = (get_vectors(box.galaxies, POSITION_COLUMNS) / 1000 + shifts[:, None]).reshape(-1, 3)
    distance = np.linalg.norm(position, axis=1)
    indices = np.flatnonzero((distance > 40) & (distance < depth))
    cos_angle = position[indices, 0] / distance[indices]
    min_cos_angle = np.sort(cos_angle)[-galaxy_count]
    indices = rng.permutation(indices[cos_angle >= min_cos_angle])
    box_row, direction = indices % len(box.galaxies), position[indices] / distance[indices, None]
    velocity = np.sum(box.require_velocities()[box_row] * direction, axis=1)
    cz = COSMOLOGY["H0"] * distance[indices] + velocity
    values = (*compute_ra_dec(direction), cz, box.galaxies["log_mstar"].to_numpy()[box_row])
    table = pd.DataFrame(dict(zip(OBSERVED_COLUMNS, values, strict=True))).round(5)
    return table, (1 - min_cos_angle) / 2


def measure_speed(directory: Path, galaxy_counts: tuple[int, int] = (100_000, 1_000_000)) -> None:
    def run_groups() -> harness.Cost:
        return harness.measure_command(*GROUPS_ARGUMENTS, "dataset.path=survey.csv", cwd=directory)

    generate_large_survey(10_000)[0].to_csv(directory / "survey.csv", index=False)
    with patch.dict(os.environ, NUMBA_CACHE_DIR=str(directory / "numba")):
        first_cost = run_groups()
        print_target("first run, with compilation, s", first_cost.seconds, at_most=120)
        print_measurement(
            f"peak {first_cost.peak_gb:.1f} GB; the second run takes {run_groups().seconds:.1f} s"
        )
        costs = []
        for galaxy_count in galaxy_counts:
            table, sky_fraction = generate_large_survey(galaxy_count)
            table.to_csv(directory / "survey.csv", index=False)
            costs.append(run_groups())
            print_measurement(
                f"{galaxy_count:,} galaxies, with tables and figures: {costs[-1].seconds:.1f} s"
            )
    print_target("peak GB", costs[1].peak_gb, at_most=4)
    print_target(
        "time ratio for ten times the galaxies", costs[1].seconds / costs[0].seconds, at_most=12
    )
    if not find_spec("nessie"):
        print_measurement("Nessie is not installed: pip install 'halo-rf[bench]'")
        return
    command = (sys.executable, "-c", NESSIE_SCRIPT, "survey.csv", str(sky_fraction))
    timeout = 3 * costs[1].seconds
    try:
        nessie_seconds = harness.measure_seconds(
            lambda: subprocess.run(command, cwd=directory, timeout=timeout, check=True)
        )
        print_measurement(f"Nessie, from the same table to its group IDs: {nessie_seconds:.1f} s")
    except subprocess.TimeoutExpired:
        nessie_seconds = timeout
        print_measurement(
            f"Nessie timed out after {timeout:.0f} s, so the ratio below is an upper bound"
        )
    print_target("halo-rf / Nessie", costs[1].seconds / nessie_seconds, at_most=1)


def main() -> None:
    with TemporaryDirectory() as directory:
        measure_speed(Path(directory))
    score_surveys()
