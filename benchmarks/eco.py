"""The real ECO survey: the finder's masses against the survey's and against X-ray masses."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from scipy.spatial.transform import Rotation

from benchmarks.harness import measure_command, print_measurement, print_target
from halo_rf.finder.survey import compute_directions, compute_ra_dec

COLUMNS = {"ra": "RADEG", "dec": "DEDEG", "cz": "CZ", "stellar_mass": "LOGMSTAR"}
REFERENCE_OVERRIDES = (
    "reference.columns.ra=RAdeg",
    "reference.columns.dec=DEdeg",
    "reference.columns.redshift=z",
    "reference.columns.halo_mass=M500",
    "reference.units.halo_mass=1e14_msun",
    "reference.definitions.halo_mass=500c",
)


def run_groups(path: Path, *overrides: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Run `halo-rf groups` on `path`, and return its tables of galaxies and groups."""
    columns = [f"dataset.columns.{key}={name}" for key, name in COLUMNS.items()]
    with TemporaryDirectory() as directory:
        arguments = (f"dataset.path={path}", *columns, *overrides, "out=out")
        measure_command("groups", *arguments, cwd=Path(directory))
        output_directory = Path(directory, "out")
        return (
            pd.read_csv(output_directory / "galaxy_masses.csv"),
            pd.read_csv(output_directory / "group_masses.csv"),
        )


def compare_survey_masses(eco: pd.DataFrame, galaxies: pd.DataFrame) -> None:
    """Compare with ECO's LOGMH, from friends-of-friends groups and abundance matching."""
    print_measurement(
        f"{galaxies['log_mhalo'].notna().sum():,} of {len(eco):,} galaxies have a mass"
    )
    satellite_fraction = (galaxies["is_central"] == 0)[eco["FC"] == 1].mean()
    print_measurement(
        f"the finder classifies {satellite_fraction:.0%} of ECO's centrals as satellites"
    )
    centrals = eco.join(galaxies).query("is_central == 1 and FC == 1").dropna(subset="log_mhalo")
    for mass_bin, subset in centrals.groupby(pd.cut(centrals["LOGMH"], [10, 11.5, 12.5, 13.5, 16])):
        low, median, high = (subset["log_mhalo"] - subset["LOGMH"]).quantile([0.16, 0.5, 0.84])
        print_measurement(
            f"LOGMH in {mass_bin}, {len(subset):,} common centrals: M200m - LOGMH is "
            f"{median:+.2f} dex, with a scatter of {(high - low) / 2:.2f}"
        )


def compare_xray_masses(eco: pd.DataFrame, galaxies: pd.DataFrame, groups: pd.DataFrame) -> None:
    """Compare with the X-ray M500c, converted to M200m."""
    eco_masses = eco.join(galaxies).query("is_central == 1").set_index("group_id")["LOGMH"]
    matches = groups.join(eco_masses).dropna(subset="log_mhalo_reference")
    columns = [
        "ra",
        "dec",
        "n_members",
        "log_mhalo",
        "lo68",
        "hi68",
        "LOGMH",
        "log_mhalo_reference",
    ]
    for line in matches[columns].round(2).to_string(index=False).splitlines():
        print_measurement(line)
    for name in ("log_mhalo", "LOGMH"):
        error = matches[name] - matches["log_mhalo_reference"]
        print_measurement(
            f"{name} - X-ray: {error.mean():+.2f} dex, with a scatter of {error.std():.2f}"
        )


def check_invariance(eco: pd.DataFrame, galaxies: pd.DataFrame) -> None:
    """Check that shuffling the rows and rotating the sky change no group or mass."""
    direction = compute_directions(eco["RADEG"].to_numpy(), eco["DEDEG"].to_numpy())
    ra, dec = compute_ra_dec(Rotation.random(rng=0).apply(direction))
    rotated_survey = eco.assign(RADEG=ra, DEDEG=dec).sample(frac=1, random_state=0)
    with TemporaryDirectory() as directory:
        path = Path(directory, "transformed.csv")
        rotated_survey.to_csv(path, index=False)
        actual = run_groups(path)[0].set_axis(rotated_survey.index).sort_index()
    changed_count = (actual["group_id"] != galaxies["group_id"]).sum()
    print_target("galaxies in another group after shuffling and rotating", changed_count, at_most=0)
    max_change = (actual["log_mhalo"] - galaxies["log_mhalo"]).abs().max()
    print_target("largest change of a mass, in dex", max_change, at_most=0.01)


def main() -> None:
    """Run the comparisons, if HALO_RF_TEST_DATA is set."""
    if not os.environ.get("HALO_RF_TEST_DATA"):
        print_measurement("skipped: HALO_RF_TEST_DATA is not set")
        return
    directory = Path(os.environ["HALO_RF_TEST_DATA"], "eco").resolve()
    path, reference_path = directory / "ECO_DR1_withradec.csv", directory / "xray_clusters.csv"
    eco = pd.read_csv(path)
    galaxies, groups = run_groups(path, f"reference.path={reference_path}", *REFERENCE_OVERRIDES)
    compare_survey_masses(eco, galaxies)
    compare_xray_masses(eco, galaxies, groups)
    check_invariance(eco, galaxies)
