"""A box observed as a survey, with the groups of the built-in finder."""

from typing import TYPE_CHECKING, override

import numpy as np

from halo_rf.catalogs.catalog import Catalog, CutFlow, Origin
from halo_rf.errors import InputError, Setting
from halo_rf.samples.geometry import compute_redshift_space_positions
from halo_rf.samples.selections.base import Membership, ObservedSelection
from halo_rf.spatial import add_periodic_images
from halo_rf.types import Floats, Ints

if TYPE_CHECKING:
    from halo_rf.finder.survey import Survey

_DISTANCE_MPC = 10_000.0  # large enough for all lines of sight to be parallel
_MARGIN_MPC = np.array([6.0, 6.0, 40.0])  # of periodic images on each side, so no group is split


class LearntSelection(ObservedSelection):
    """The settings in `conf/selection/learnt.yaml`."""

    mass_limit: float

    @override
    def find_groups(self, box: Catalog, origin: Origin, rng: np.random.Generator) -> Membership:
        """Return the finder's groups. Each has the halo mass of its most massive galaxy's host."""
        from halo_rf.finder.training import load_builtin_model

        box.require_velocities()
        limit = origin.from_user_units(self.mass_limit)
        log_mstar = rng.normal(box.galaxies["log_mstar"].to_numpy(), self.noise_dex)
        is_observed = log_mstar >= limit
        if limit < box.info.resolved_above or not is_observed.any():
            bounds = (box.info.resolved_above, float(log_mstar.max(initial=0)))
            low, high = sorted(origin.to_user_units(bound) for bound in bounds)
            raise InputError(
                t"{Setting('selection.mass_limit')} is {self.mass_limit:g}, but the resolved "
                t"galaxies of {box.info.name} span {low:.4g} to {high:.4g}. "
                t"Set it within that range."
            )
        survey, original_index = self._build_survey(
            box, origin, np.flatnonzero(is_observed), log_mstar
        )
        central_index = load_builtin_model().find_groups(survey).central_index

        host_rows, original_rows = box.find_host_rows(), survey.catalog_row[original_index]
        is_central = np.zeros(len(log_mstar), dtype=bool)
        is_central[original_rows] = central_index[original_index] == original_index
        cut_flow = CutFlow(box.info.name, "galaxies", len(log_mstar), [])
        cut_flow.apply_cut(is_observed, "observed below the mass limit")
        cut_flow.apply_cut(is_central, "a member of a more massive galaxy's group")
        cut_flow.apply_cut(host_rows >= 0, "no known host halo to learn from")

        centre_index = original_index[cut_flow.mask[original_rows]]
        member_index = np.flatnonzero(np.isin(central_index, centre_index))
        return Membership(
            halo_row=host_rows[survey.catalog_row[centre_index]],
            mass_limit=np.full(len(centre_index), limit),
            group_index=np.searchsorted(centre_index, central_index[member_index]),
            galaxy_row=survey.catalog_row[member_index],
            log_mstar=survey.log_mstar[member_index],
            cuts=tuple(cut_flow.cuts),
        )

    def _build_survey(
        self, box: Catalog, origin: Origin, galaxy_rows: Ints, log_mstar: Floats
    ) -> tuple[Survey, Ints]:
        """Return a survey of `galaxy_rows` with periodic images, and the originals' indices."""
        from halo_rf.finder.mocks import build_box_survey

        redshift = origin.redshift or 0.0
        mpc_per_kpc = (1 + redshift) / 1000  # physical to comoving
        size_mpc = box.extent.size_kpc * mpc_per_kpc
        margin_mpc = np.minimum(_MARGIN_MPC, size_mpc)
        galaxy_rows = galaxy_rows[np.argsort(-log_mstar[galaxy_rows])]
        positions = compute_redshift_space_positions(box, galaxy_rows, self.line_of_sight)
        source_index, images = add_periodic_images(positions * mpc_per_kpc, size_mpc, margin_mpc)
        order = np.argsort(source_index, kind="stable")  # a Survey is sorted by descending mass
        catalog_rows = galaxy_rows[source_index[order]]
        x, y, depth = (images[order] + margin_mpc).T
        direction = np.column_stack([np.full(len(order), _DISTANCE_MPC), x, y])
        survey = build_box_survey(
            box.extent.hubble_kms_kpc,
            redshift,
            depth,
            catalog_row=catalog_rows,
            direction=direction / np.linalg.norm(direction, axis=1, keepdims=True),
            distance_mpc=_DISTANCE_MPC,
            log_mstar=log_mstar[catalog_rows],
            mass_limit=origin.from_user_units(self.mass_limit),
            completeness=1.0,
            volume_mpc3=np.prod(size_mpc + 2 * margin_mpc),
            magnitudes=origin.magnitudes,
        )
        return survey, np.flatnonzero(order < len(galaxy_rows))
