"""A flux-limited group catalogue of the mock, as a table of members."""

import numpy as np
import pandas as pd

import halo_rf

CYLINDER = "cylinder_1000kpc_1000kms"


def build_flux_limited_table(catalog, seed=1):
    """Return groups at uniform density, whose mass limit rises from 10^8.5 as distance squared."""
    sample = halo_rf.select_sample(catalog, "survey", mass_limit=8.5, seed=seed)
    distance = 10 * np.random.default_rng(seed).random(len(sample)) ** (1 / 3)
    mass_limit = 8.5 + 2 * np.log10(np.maximum(distance, 1))
    group_index = sample.members.group
    table = pd.DataFrame(
        {
            "group": group_index + 1,
            "stellar_mass": sample.members.log_mstar,
            "halo_mass": sample.log_mhalo[group_index],
            "limit": mass_limit[group_index],
            "distance": distance[group_index],
        }
    )
    return table[table["stellar_mass"] >= table["limit"]]
