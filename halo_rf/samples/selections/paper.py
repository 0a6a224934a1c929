"""The paper's selection: every galaxy within the true radius of a halo (section 2.2)."""

from typing import Literal, override

import numpy as np

from halo_rf.catalogs.catalog import POSITION_COLUMNS, Catalog, Origin, RequiredData, get_vectors
from halo_rf.samples.selections.base import Membership, Selection
from halo_rf.spatial import find_in_spheres


class PaperSelection(Selection):
    """The settings in `conf/selection/paper.yaml`."""

    members: Literal["sphere", "fof"]
    central: Literal["first_subhalo", "most_massive"]

    observed = False

    @property
    @override
    def membership(self) -> str:
        return "fof" if self.members == "fof" else f"r{self.halo_mass}"

    @property
    @override
    def required_data(self) -> RequiredData:
        return RequiredData(halo_mass=self.halo_mass, fof_hosts=self.members == "fof")

    @property
    @override
    def ranks_by_mass(self) -> bool:
        return self.central == "most_massive"

    @override
    def find_groups(self, box: Catalog, origin: Origin, rng: np.random.Generator) -> Membership:
        if self.members == "fof":
            host_rows = box.find_host_rows()
            galaxy_rows = np.flatnonzero(host_rows >= 0)
            group_index = host_rows[galaxy_rows]
        else:
            group_index, galaxy_rows = find_in_spheres(
                get_vectors(box.galaxies, POSITION_COLUMNS),
                get_vectors(box.halos, POSITION_COLUMNS),
                box.halos["radius_kpc"].to_numpy(),
                box.extent.size_kpc,
            )
        # The central is a member exactly once, regardless of its position.
        central_rows, halo_rows = box.halos["central_row"].to_numpy(), np.arange(len(box.halos))
        is_satellite = galaxy_rows != central_rows[group_index]
        galaxy_rows = np.concatenate([central_rows, galaxy_rows[is_satellite]])
        return Membership(
            halo_row=halo_rows,
            mass_limit=np.full(len(halo_rows), origin.resolved_above),
            group_index=np.concatenate([halo_rows, group_index[is_satellite]]),
            galaxy_row=galaxy_rows,
            log_mstar=box.galaxies["log_mstar"].to_numpy()[galaxy_rows],
            is_central=None if self.ranks_by_mass else np.arange(len(galaxy_rows)) < len(halo_rows),
        )
