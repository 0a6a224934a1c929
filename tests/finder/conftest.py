import numpy as np
import pytest

import halo_rf
from halo_rf.finder.mocks import observe_box


@pytest.fixture(scope="session")
def box():
    return halo_rf.load_catalog("universes", seed=5, count=1, size_mpc=70, min_log_mstar=9)


@pytest.fixture(scope="session")
def mock(box):
    """The largest of six random surveys of `box`."""
    is_held_out = np.ones(len(box.galaxies), dtype=bool)
    mocks = (observe_box(box, 9.0, is_held_out, np.random.default_rng(seed)) for seed in range(6))
    return max(mocks, key=lambda mock: len(mock.log_mhalo))
