"""A box observed as a survey: noisy masses, a mass limit, and cylinders in redshift space."""

from typing import Any, Literal, override

import numpy as np
from pydantic import Field, field_validator

from halo_rf.catalogs.catalog import Catalog, CutFlow, Origin
from halo_rf.errors import InputError, Setting
from halo_rf.samples.geometry import compute_redshift_space_positions, find_cylinder_members
from halo_rf.samples.selections.base import Membership, ObservedSelection
from halo_rf.spatial import mark_cell_maxima


class SurveySelection(ObservedSelection):
    """The settings in `conf/selection/survey.yaml`."""

    centres: Literal["observed", "halos"]
    aperture_kpc: float = Field(gt=0, le=5000)
    velocity_kms: float = Field(gt=0, le=5000)
    mass_limit: tuple[float, float]

    @field_validator("mass_limit", mode="before")
    @classmethod
    def _convert_to_range(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) != 2:
            raise ValueError("it must be one value, or a range such as [9,10.5]")
        return value if isinstance(value, list | tuple) else (value, value)

    @property
    @override
    def membership(self) -> str:
        return f"cylinder_{self.aperture_kpc:g}kpc_{self.velocity_kms:g}kms"

    @override
    def find_groups(self, box: Catalog, origin: Origin, rng: np.random.Generator) -> Membership:
        """Return a group for each galaxy that is the most massive one observed in its cylinder.

        No cut uses the true halo mass, so the groups follow the cosmic prior for any combination
        of boxes. A group centred on a satellite has the mass of that satellite's host.
        """
        box.require_velocities()
        noise = rng.normal(0, self.noise_dex, len(box.galaxies))
        log_mstar = box.galaxies["log_mstar"].to_numpy() + noise
        min_limit, max_limit = self._get_limit_range(origin)
        halo_limits = rng.uniform(min_limit, max_limit, len(box.halos))
        if self.centres == "halos":
            centre_rows, halo_rows = box.halos["central_row"].to_numpy(), np.arange(len(box.halos))
            cut_flow = CutFlow(box.info.name, "halos", len(centre_rows), [])
        else:
            centre_rows, halo_rows = np.arange(len(log_mstar)), box.find_host_rows()
            cut_flow = CutFlow(box.info.name, "galaxies", len(centre_rows), [])
        limits = halo_limits[halo_rows]
        is_resolved = limits >= box.info.resolved_above
        cut_flow.apply_cut(halo_rows >= 0, "no known host halo to learn from")
        cut_flow.apply_cut(is_resolved, "mass limit below what the box resolves")
        cut_flow.apply_cut(log_mstar[centre_rows] >= limits, "observed below the mass limit")

        # Searching only around cell maxima avoids n² pairs in a cluster of n galaxies.
        cylinder_kpc = self.aperture_kpc, self._get_half_length_kpc(box)
        observed_rows = np.flatnonzero(log_mstar >= min_limit)
        positions = compute_redshift_space_positions(box, observed_rows, self.line_of_sight)
        is_cell_maximum = np.zeros(len(log_mstar), dtype=bool)
        is_cell_maximum[observed_rows] = mark_cell_maxima(
            positions, log_mstar[observed_rows], *cylinder_kpc
        )
        is_dominant = cut_flow.mask & is_cell_maximum[centre_rows]
        candidate_centres = np.flatnonzero(is_dominant)
        candidate_index, galaxy_rows = find_cylinder_members(
            box, centre_rows[candidate_centres], observed_rows, *cylinder_kpc, self.line_of_sight
        )
        centre_index, member_log_mstar = candidate_centres[candidate_index], log_mstar[galaxy_rows]
        is_dominant[centre_index[member_log_mstar > log_mstar[centre_rows[centre_index]]]] = False
        centre_mask = cut_flow.apply_cut(is_dominant, "a more massive galaxy in the cylinder")

        is_member = centre_mask[centre_index] & (member_log_mstar >= limits[centre_index])
        return Membership(
            halo_row=halo_rows[centre_mask],
            mass_limit=limits[centre_mask],
            group_index=(np.cumsum(centre_mask) - 1)[centre_index[is_member]],
            galaxy_row=galaxy_rows[is_member],
            log_mstar=member_log_mstar[is_member],
            cuts=tuple(cut_flow.cuts),
        )

    def _get_limit_range(self, origin: Origin) -> tuple[float, float]:
        """Return the bounds of `mass_limit` as `log_mstar`, validated against the resolution."""
        min_limit, max_limit = sorted(map(origin.from_user_units, self.mass_limit))
        resolution_limit = min(box.resolved_above for box in origin.boxes)
        if min_limit < resolution_limit:
            quantity = "an absolute magnitude" if origin.magnitudes else "a log stellar mass"
            raise InputError(
                t"{Setting('selection.mass_limit')} reaches {origin.to_user_units(min_limit):g}, "
                t"but {origin.name} resolves galaxies only to {quantity} of "
                t"{origin.to_user_units(resolution_limit):.4g}. Set it to {quantity} within that "
                t"limit, or change {Setting('dataset.band')}."
            )
        return min_limit, max_limit

    def _get_half_length_kpc(self, box: Catalog) -> float:
        """Return the cylinder's half-length, after validating that the cylinder fits in `box`."""
        half_length_kpc = self.velocity_kms / box.extent.hubble_kms_kpc
        size_kpc = 2 * max(half_length_kpc, self.aperture_kpc)
        if size_kpc >= box.extent.size_kpc:
            raise InputError(
                t"A cylinder {size_kpc / 1000:.1f} Mpc long does not fit in {box.info.name}, whose "
                t"side is {box.extent.size_kpc / 1000:.1f} Mpc. Lower "
                t"{Setting('selection.velocity_kms')} or {Setting('selection.aperture_kpc')}."
            )
        return half_length_kpc
