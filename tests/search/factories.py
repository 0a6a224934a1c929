"""Synthetic halos, and the built-in models as unfitted scikit-learn estimators."""

import numpy as np
import pandas as pd

from halo_rf.models.estimators import resolve_estimator


def make_halos(halo_count=300, feature_count=4, seed=0):
    """Return features sm1, sm2, ... and the target. Their scatter increases with the rank."""
    rng = np.random.default_rng(seed)
    y = 12.5 + rng.exponential(0.4, halo_count)
    columns = {
        f"sm{rank}": y - 2 + rng.normal(0, 0.1 + 0.05 * rank, halo_count)
        for rank in range(1, feature_count + 1)
    }
    return pd.DataFrame(columns), y


def make_forest(seed=0, **params):
    return resolve_estimator("forest", **params).build(seed)


def make_smooth(**params):
    return resolve_estimator("smooth", **params).build(0)


def make_linear():
    return resolve_estimator("linear").build(0)
