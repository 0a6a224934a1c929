"""The accuracy and coverage of a model of the TNG100 excerpt on other catalogues.

This measures `TRANSFER_DEX`. It needs the real catalogues, in the directory HALO_RF_TEST_DATA.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import halo_rf
from benchmarks.harness import print_measurement

_SURVEY_FILES = {
    "tng100": ["tng100"],
    "mocks": [f"eco-mock-{number}" for number in range(1, 5)],
    "sage": ["sage"],
}


def build_catalog_loaders(data_directory: Path) -> dict[str, Callable[[], halo_rf.Catalog]]:
    """Return, by name, a function that reads each catalogue of groups with reference masses."""
    loaders = {"cosmos": partial(_load_cosmos, data_directory / "cosmos-xray-groups")}
    for name, file_stems in _SURVEY_FILES.items():
        paths = [data_directory / "sky" / f"{stem}.csv.gz" for stem in file_stems]
        loaders[name] = partial(_load_surveys, paths, "true_halo")
        loaders[f"{name}, Tinker's groups"] = partial(_load_surveys, paths, "peer_group")
    return loaders


def _load_cosmos(directory: Path) -> halo_rf.Catalog:
    return halo_rf.load_catalog(
        "table",
        path=directory / "xray_group_members_cleaned.csv",
        hosts=directory / "xgroups.tbl",
        columns={
            "group": "group_id",
            "stellar_mass": "sm",
            "central": "mmggs",
            "halo_mass": "m200c",
        },
        min={"p_mem": 0.5},
    )


def _load_surveys(paths: list[Path], group_column: str) -> halo_rf.Catalog:
    """Concatenate surveys. A group's true mass is that of its most massive galaxy's halo."""
    frames = [pd.read_csv(path).assign(file=path.name) for path in paths]
    galaxies = pd.concat(frames, ignore_index=True)
    groups = galaxies.sort_values("log_mstar", ascending=False).groupby(["file", group_column])
    columns = {
        "group": groups.ngroup() + 1,
        "stellar_mass": galaxies["log_mstar"],
        "halo_mass": groups["true_log_mhalo"].transform("first"),
    }
    return halo_rf.load_catalog(pd.DataFrame(columns), columns={"halo_mass": "halo_mass"})


def compute_transfer_scores(model: halo_rf.Model, catalog: halo_rf.Catalog) -> dict[str, float]:
    """Return the errors and the coverage of the groups that get a mass with default options."""
    masses = halo_rf.predict(model, catalog).assign(true=catalog.halos["log_mhalo"]).dropna()
    errors = masses["log_mhalo"] - masses["true"]
    return {
        "groups": len(masses),
        "bias": errors.mean(),
        "scatter": errors.std(),
        "excess": np.sqrt(np.mean(errors**2 - masses["sigma_stat"] ** 2)),
        "coverage68": masses["true"].between(masses["lo68"], masses["hi68"]).mean(),
        "coverage95": masses["true"].between(masses["lo95"], masses["hi95"]).mean(),
        "half_width": (masses["hi68"] - masses["lo68"]).median() / 2,
    }


def main() -> None:
    if not (data_directory := os.environ.get("HALO_RF_TEST_DATA")):
        print_measurement("skipped: HALO_RF_TEST_DATA is not set")
        return
    excerpt_path = Path(data_directory, "TNG100-1-excerpt", "output")
    excerpt = halo_rf.load_catalog("tng100", path=excerpt_path)
    model = halo_rf.fit(halo_rf.select_sample(excerpt), "top7", "smooth")
    loaders = build_catalog_loaders(Path(data_directory))
    scores = {name: compute_transfer_scores(model, load()) for name, load in loaders.items()}
    print(pd.DataFrame(scores).T.round(2).to_string())
