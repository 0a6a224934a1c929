"""Converting the boxes or the table of a Catalog to a Sample, before the cut on member count."""

from dataclasses import replace

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import (
    POSITION_COLUMNS,
    Catalog,
    Columns,
    CutFlow,
    build_frame,
    get_extra_columns,
    get_vectors,
)
from halo_rf.catalogs.members import Members
from halo_rf.errors import InputError, Placeholder, Setting
from halo_rf.samples.completeness import estimate_completeness_limit
from halo_rf.samples.geometry import (
    compute_box_offsets,
    compute_sky_offsets,
    find_cylinder_members,
    has_velocities,
)
from halo_rf.samples.sample import Provenance, Sample
from halo_rf.samples.selections.base import Membership, Selection
from halo_rf.spatial import find_in_spheres
from halo_rf.targets import HALO_MASS
from halo_rf.types import Bools, Floats

_BELOW_CUT_LOG_MHALO = 11.0  # the lowest mass in Figure 1
_FIXED_APERTURE_KPC, _FIXED_APERTURE_KMS = 1000.0, 1000.0  # independent of the halo's size


def convert_boxes(
    catalog: Catalog, selection: Selection, seed: int, *, geometry: bool, below_cut: bool
) -> Sample:
    """Return the groups that `selection` finds in all boxes. See `build_sample` for the options."""
    origin = catalog.origin
    if origin.definitions.halo_mass != selection.halo_mass:
        raise InputError(
            f"The catalogue holds M{origin.definitions.halo_mass}, not M{selection.halo_mass}. "
            f"Load it with halo_mass={selection.halo_mass}."
        )
    cuts, completeness_limits = list(catalog.cuts), []
    halo_frames, box_members = [], []
    for index, box in enumerate(catalog.split_boxes()):
        log_mhalo = box.halos["log_mhalo"].to_numpy()
        completeness_limits.append(estimate_completeness_limit(log_mhalo) or 0.0)
        if not selection.observed:
            min_log_mhalo = box.info.min_log_mhalo
            completeness_limits.append(min_log_mhalo)
            if below_cut:
                min_log_mhalo = min(min_log_mhalo, _BELOW_CUT_LOG_MHALO)
            cut_flow = CutFlow(box.info.name, "halos", len(log_mhalo), cuts)
            halos = box.halos[apply_halo_mass_cut(cut_flow, log_mhalo, min_log_mhalo)]
            box = replace(box, halos=halos.reset_index(drop=True))
            if below_cut:
                richness = build_frame({}, _count_in_fixed_aperture(box, origin.resolved_above))
                box = replace(box, halos=box.halos.join(richness))
        membership = selection.find_groups(box, origin, np.random.default_rng([seed, index]))
        cuts += membership.cuts
        halos = box.halos.take(membership.halo_row)
        halo_frames.append(halos.assign(dataset=index, mass_limit=membership.mass_limit))
        box_members.append(_rank_box_members(box, membership, geometry, selection.line_of_sight))

    halos = pd.concat(halo_frames, join="inner", ignore_index=True)
    definitions = origin.definitions.model_copy(update={"membership": selection.membership})
    provenance = Provenance(
        origin=origin.model_copy(update={"definitions": definitions}),
        selection=selection.name,
        selection_settings=selection.model_dump(mode="json"),
        observed=selection.observed,
        ranks_by_mass=selection.ranks_by_mass,
        max_fit_halos=getattr(selection, "max_fit_halos", None),
        complete_above=max(completeness_limits),
        cuts=tuple(cuts),
    )
    halos["redshift"] = np.nan if origin.redshift is None else float(origin.redshift)
    return _assemble_sample(provenance, halos, Members.concatenate(box_members))


def convert_table(catalog: Catalog, rank_by_mass: bool = False) -> tuple[Sample, Bools | None]:
    """Return all groups of a table, uncut, and whether each has a central (None: no members).

    With `rank_by_mass`, rank 1 is the most massive member even if another is marked as central.
    """
    if catalog.kind == "survey":
        raise InputError(
            t"This table has no groups. Set "
            t"{Setting('dataset.columns.group', Placeholder('COLUMN'))} to the column of their IDs."
        )
    galaxies, halos, group_count = catalog.galaxies, catalog.halos, len(catalog.halos)
    provenance = Provenance(origin=catalog.origin, selection="paper", cuts=catalog.cuts)
    if catalog.kind == "halos":
        halos = halos.assign(
            dataset=0,
            log_mhalo=get_extra_columns(halos).get(HALO_MASS.name, np.nan),
            mass_limit=np.nan,
            redshift=np.nan,
        )
        members = Members.from_counts(np.zeros(group_count, np.int64), np.empty(0))
        sample = _assemble_sample(provenance, halos, members)
        return sample.with_provenance(selection="rows", has_members=False, min_members=0), None

    group_index = galaxies["halo_row"].to_numpy()
    is_central = galaxies["is_central"].to_numpy() if "is_central" in galaxies else None
    members = Members.from_unsorted(
        group_count,
        group_index,
        galaxies["log_mstar"].to_numpy(),
        None if rank_by_mass else is_central,
        get_extra_columns(galaxies),
    )
    offsets = compute_sky_offsets(members, halos["redshift"].to_numpy())
    members = members.replace_columns({**offsets, **members.columns})
    sample = _assemble_sample(provenance, halos.assign(dataset=0), members)
    central_groups = group_index if is_central is None else group_index[is_central]
    return (
        sample.with_provenance(complete_above=estimate_completeness_limit(sample.log_mhalo)),
        np.bincount(central_groups, minlength=group_count) > 0,
    )


def apply_halo_mass_cut(cut_flow: CutFlow, log_mhalo: Floats, min_log_mhalo: float) -> Bools:
    """Apply the paper's cut on true halo mass (section 2.2), and return the updated mask."""
    return cut_flow.apply_cut(
        log_mhalo > min_log_mhalo, f"halo mass not above 10^{min_log_mhalo:g}"
    )


def _assemble_sample(provenance: Provenance, halos: pd.DataFrame, members: Members) -> Sample:
    return Sample(
        about=provenance,
        dataset=halos["dataset"].to_numpy(),
        halo_id=halos["id"].to_numpy(),
        log_mhalo=halos["log_mhalo"].to_numpy(),
        mass_limit=halos["mass_limit"].to_numpy(),
        redshift=halos["redshift"].to_numpy(),
        members=members,
        columns=get_extra_columns(halos),
    )


def _rank_box_members(box: Catalog, membership: Membership, geometry: bool, axis: int) -> Members:
    """Rank the members, and attach the extra columns of `box` and, with `geometry`, offsets."""
    extra_columns = get_extra_columns(box.galaxies)
    has_columns = geometry or bool(extra_columns)
    members = Members.from_unsorted(
        len(membership.halo_row),
        membership.group_index,
        membership.log_mstar,
        membership.is_central,
        {"galaxy_row": membership.galaxy_row.astype(np.float64)} if has_columns else None,
    )
    if not has_columns:
        return members
    galaxy_rows = members["galaxy_row"].astype(np.int64)
    columns = {name: values[galaxy_rows] for name, values in extra_columns.items()}
    if geometry:
        columns |= compute_box_offsets(box, members, galaxy_rows, axis)
    return members.replace_columns(columns)


def _count_in_fixed_aperture(box: Catalog, min_log_mstar: float) -> Columns:
    """Count the galaxies in a fixed cylinder around each halo. Halos below the mass cut get NaN.

    The aperture is a sphere if `box` has no velocities or is shorter than the cylinder.
    """
    halo_rows = np.flatnonzero(box.halos["log_mhalo"] > box.info.min_log_mhalo)
    halos = box.halos.take(halo_rows)
    galaxy_rows = np.flatnonzero(box.galaxies["log_mstar"] >= min_log_mstar)
    half_length_kpc = _FIXED_APERTURE_KMS / box.extent.hubble_kms_kpc
    if has_velocities(box) and box.extent.size_kpc > 2 * half_length_kpc:
        name, central_rows = "cylinder_richness", halos["central_row"].to_numpy()
        centre_index, _ = find_cylinder_members(
            box, central_rows, galaxy_rows, _FIXED_APERTURE_KPC, half_length_kpc, axis=2
        )
    else:
        name = "sphere_richness"
        centre_index, _ = find_in_spheres(
            get_vectors(box.galaxies, POSITION_COLUMNS)[galaxy_rows],
            get_vectors(halos, POSITION_COLUMNS),
            np.full(len(halos), _FIXED_APERTURE_KPC),
            box.extent.size_kpc,
        )
    counts = np.full(len(box.halos), np.nan)
    counts[halo_rows] = np.bincount(centre_index, minlength=len(halos))
    return {name: counts}
