"""The base classes of selections, and the result of applying one to a box."""

from typing import ClassVar, Literal, NamedTuple, override

import numpy as np
from pydantic import Field

from halo_rf.catalogs.catalog import Catalog, Cut, Origin, RequiredData
from halo_rf.config import Count, Settings
from halo_rf.samples.sample import PAPER_MIN_MEMBERS
from halo_rf.types import Bools, Floats, HaloMass, Ints


class Membership(NamedTuple):
    """The groups in one box. A galaxy may belong to several, and members may be in any order."""

    halo_row: Ints  # (groups,) the row in `box.halos` whose mass is the group's target
    mass_limit: Floats  # (groups,) the members' completeness limit in `log_mstar`
    group_index: Ints  # (members,) index into the two arrays above
    galaxy_row: Ints  # (members,) the row in `box.galaxies`
    log_mstar: Floats  # (members,) including any observational noise
    is_central: Bools | None = None  # (members,) if None, the most massive is rank 1
    cuts: tuple[Cut, ...] = ()


class Selection(Settings):
    """The settings that all selections have, and the interface that they implement."""

    name: str
    halo_mass: HaloMass
    min_members: Count | None

    observed: ClassVar[bool]  # whether it uses only observable quantities

    def find_groups(self, box: Catalog, origin: Origin, rng: np.random.Generator) -> Membership:
        """Return the groups in the one-box Catalog `box`. `origin` describes all of the boxes."""
        raise NotImplementedError

    @property
    def membership(self) -> str:
        """The value of `Definitions.membership` for this selection."""
        return self.name

    @property
    def required_data(self) -> RequiredData:
        """The data that must be read from a simulation."""
        return RequiredData(
            halo_mass=self.halo_mass, velocities=self.observed, fof_hosts=self.observed
        )

    @property
    def line_of_sight(self) -> int:
        """The axis along which the members' radii are projected and their velocities measured."""
        return 2

    @property
    def ranks_by_mass(self) -> bool:
        """Whether rank 1 is the most massive member, even if that is not the central."""
        return self.observed

    def get_min_members(self, max_rank: int) -> int:
        """Return the minimum member count for features up to `max_rank`.

        It defaults to 1 for an observed group, whose missing ranks are imputed.
        """
        return self.min_members or (1 if self.observed else max(PAPER_MIN_MEMBERS, max_rank))


class ObservedSelection(Selection):
    """A selection that observes a box along `axis`, with `noise_dex` on the stellar masses."""

    noise_dex: float = Field(ge=0, le=1)
    axis: Literal["x", "y", "z"]
    max_fit_halos: Count | None = Field(ge=1000)

    observed = True

    @property
    @override
    def line_of_sight(self) -> int:
        return "xyz".index(self.axis)
