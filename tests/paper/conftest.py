import numpy as np
import pytest

from halo_rf.catalogs.catalog import Origin
from halo_rf.catalogs.members import Members
from halo_rf.config import load_preset
from halo_rf.models.estimators import resolve_estimator
from halo_rf.paper.study import Study
from halo_rf.samples.sample import Provenance, Sample
from halo_rf.search.efs import SearchSettings
from halo_rf.search.tune import TuneSettings
from halo_rf.search.workers import Parallel

TOP7 = tuple(f"sm{k}" for k in range(1, 8))
QUICK_GRID = {
    "n_estimators": [4, 8],
    "max_depth": [2, 20, None],
    "min_samples_leaf": [5, 10],
    "min_samples_split": [10],
}


def _build_sample(
    halo_count=20_000,
    *,
    central_scatter=0.17,
    satellite_scatter=0.2,
    autocorrelation=0.7,
    richness_slope=1.0,
    mass_slope=1.0,
    origin=None,
):
    """Return a synthetic sample. With the default options, all of the paper's conclusions hold.

    Ranks 1 to 7 are linear in log halo mass with `mass_slope`, plus Gaussian noise. The noise of
    the satellites is an AR(1) process in rank, so ranks 2 and 7 are the least correlated. The
    number of fainter members is a power law in mass with `richness_slope`, or zero for None. The
    column `cylinder_richness` counts all members.
    """
    rng = np.random.default_rng(0)
    mass_offset = rng.normal(0, 0.4, halo_count)
    lags = np.abs(np.subtract.outer(np.arange(6), np.arange(6)))
    covariance = autocorrelation**lags
    satellite_noise = rng.multivariate_normal(
        np.zeros(6), covariance, halo_count, method="cholesky"
    )
    central_noise = rng.normal(0, central_scatter, halo_count)
    noise = np.column_stack([central_noise, satellite_noise * satellite_scatter])
    top_ranks = 11.5 - 0.4 * np.arange(7) + mass_slope * mass_offset[:, None] + noise
    if richness_slope is None:
        faint_counts = np.zeros(halo_count, int)
    else:
        faint_counts = rng.poisson(20 * 10 ** (richness_slope * mass_offset))
    insert_indices = np.repeat(7 * np.arange(1, halo_count + 1), faint_counts)
    log_mstar = np.insert(top_ranks.ravel(), insert_indices, 6.0)
    return Sample(
        about=Provenance(origin=origin or Origin(name="toy"), selection="paper"),
        dataset=np.zeros(halo_count, np.int64),
        halo_id=np.arange(halo_count),
        log_mhalo=13.5 + mass_offset,
        mass_limit=np.full(halo_count, np.nan),
        redshift=np.full(halo_count, np.nan),
        members=Members.from_counts(7 + faint_counts, log_mstar),
        columns={"cylinder_richness": 7.0 + faint_counts},
    )


def _build_study(candidates, model="forest", search=None, tuning=None, **overrides):
    """Return a study of `candidates` with a small forest and tuning grid, on one worker."""
    hyperparameters = {"n_estimators": 8} if model == "forest" else {}
    tuning = {"grid": QUICK_GRID if hyperparameters else {}, **(tuning or {})}
    settings = {
        "feature_names": TOP7,
        "min_members": 7,
        "estimator": resolve_estimator(model, **hyperparameters),
        "tune": TuneSettings.parse(load_preset("tuning", "default", **tuning)),
        "efs": SearchSettings.parse({"max_size": None, "always": [], **(search or {})}),
        "seed": 0,
        "holdout": 0.2,
        "parallel": Parallel(workers=1),
    }
    return Study(candidates, **settings | overrides)


@pytest.fixture(scope="session")
def make_sample():
    return _build_sample


@pytest.fixture(scope="session")
def make_study():
    return _build_study
