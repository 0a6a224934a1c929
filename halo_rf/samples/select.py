"""The path from a Catalog to a Sample for training or prediction: requirements, target and cuts."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halo_rf.catalogs.catalog import VELOCITY, Catalog, Cut, CutFlow, RequiredData
from halo_rf.config import load_preset
from halo_rf.errors import InputError, Placeholder, Setting, Text
from halo_rf.extensions import find_user_target
from halo_rf.samples.completeness import estimate_completeness_limit, validate_mass_limit
from halo_rf.samples.convert import apply_halo_mass_cut, convert_boxes, convert_table
from halo_rf.samples.features import find_feature
from halo_rf.samples.sample import Sample
from halo_rf.samples.selections import Selection, parse_selection
from halo_rf.targets import HALO_MASS, Target, infer_target
from halo_rf.types import Bools

MIN_HALOS = 20  # four in each of five folds


def compute_requirements(
    base: RequiredData,
    feature_names: Sequence[str],
    columns: Sequence[str] = (),
    target: str | None = None,
) -> RequiredData:
    """Extend `base` with the data for `feature_names`, the halo `columns` and `target`."""
    member_columns = list(base.columns)
    for name in feature_names:
        if name not in columns:
            member_columns += find_feature(name).member_columns
    halo_columns = [*base.halo_columns, *columns]
    if target:
        target_function = find_user_target(target)
        halo_columns += target_function.needs if target_function else [target]
    changes = {
        "velocities": base.velocities or VELOCITY in member_columns,
        "columns": tuple(name for name in dict.fromkeys(member_columns) if name != "log_mstar"),
        "halo_columns": tuple(dict.fromkeys(halo_columns)),
    }
    return base.model_copy(update=changes)


def build_sample(
    catalog: Catalog,
    selection: Selection,
    seed: int = 0,
    *,
    target: str | None = None,
    geometry: bool = True,
    below_cut: bool = False,
) -> Sample:
    """Return the halos of `catalog` under `selection`, before `apply_cuts`.

    With `geometry`, members in a box get projected radii and velocities. `below_cut` adds data
    that only the paper's figures and claims use: the halos below each box's mass cut, and each
    halo's richness in a fixed aperture.
    """
    if catalog.kind == "boxes":
        sample = convert_boxes(catalog, selection, seed, geometry=geometry, below_cut=below_cut)
        return assign_target(sample, target)
    _validate_table_selection(catalog, selection)
    sample, has_central = convert_table(catalog)
    if has_central is not None:
        sample = _apply_table_cuts(sample, has_central)
    has_mass = np.isfinite(sample.log_mhalo)
    if target in (None, HALO_MASS.name) and has_mass.any():
        return sample.filter_halos({"no halo mass": has_mass})
    return assign_target(sample, target)


def collect_groups(
    catalog: Catalog, selection: Selection, seed: int, geometry: bool, rank_by_mass: bool
) -> tuple[Sample, Bools | None]:
    """Return the groups to predict, and whether each has a usable central (None: not applicable).

    Boxes give the groups that pass `selection`. A table gives all of its groups: see
    `convert_table` for `rank_by_mass`.
    """
    if catalog.kind != "boxes":
        return convert_table(catalog, rank_by_mass)
    sample = build_sample(catalog, selection, seed, geometry=geometry)
    return apply_cuts(sample, selection.get_min_members(1)), None


def assign_target(sample: Sample, name: str | None) -> Sample:
    """Set the target to the halo column or user function `name`, and drop halos with no value."""
    if name is None or name == HALO_MASS.name:
        return sample
    if sample.about.origin.boxes and (match := re.fullmatch("log_m(200m|200c|500c|vir)", name)):
        raise InputError(
            t"{name} is a halo mass, which requires validation that other targets do not get. "
            t"Leave {Setting('target')} unset, and set {Setting('selection.halo_mass', match[1])}."
        )
    if sample.get_column(name) is None and (function := find_user_target(name)):
        columns = {key: sample.require_column(key) for key in (HALO_MASS.name, *function.needs)}
        values = function.compute_values(columns, len(sample))
        target = Target(name=name, unit=function.unit)
    else:
        values, target = sample.require_column(name), infer_target(name)
    sample = replace(sample, columns={**sample.columns, name: values})
    return sample.with_provenance(target=target).filter_halos({f"no {name}": np.isfinite(values)})


def apply_cuts(sample: Sample, min_members: int) -> Sample:
    """Return the halos with `min_members` or more that, unless observed, pass the halo mass cut."""
    provenance = sample.about
    if not provenance.has_members:
        return sample
    halo_mask = np.zeros(len(sample), dtype=bool)
    cuts: list[Cut] = []
    completeness_limits = [provenance.complete_above]
    reason = f"fewer than {min_members} members" if min_members > 1 else "no members"
    for index, name in enumerate(provenance.datasets):
        in_dataset = sample.dataset == index
        log_mhalo = sample.log_mhalo[in_dataset]
        cut_flow = CutFlow(name, "halos", len(log_mhalo), cuts)
        if provenance.origin.boxes and not provenance.observed:
            min_log_mhalo = provenance.origin.boxes[index].min_log_mhalo
            if (log_mhalo <= min_log_mhalo).any():
                apply_halo_mass_cut(cut_flow, log_mhalo, min_log_mhalo)
        member_counts = sample.members.counts[in_dataset]
        halo_mask[in_dataset] = cut_flow.apply_cut(member_counts >= min_members, reason)
        # A model may later be applied to groups that this cut would have removed.
        if not provenance.observed and cuts[-1].removed:
            completeness_limits.append(estimate_completeness_limit(log_mhalo[cut_flow.mask]))
    complete_above = max((x for x in completeness_limits if x is not None), default=None)
    return (
        sample.take(halo_mask)
        .with_cuts(cuts)
        .with_provenance(min_members=min_members, complete_above=complete_above)
    )


def select_trainable(sample: Sample, feature_names: Sequence[str]) -> Sample:
    """Validate `sample` for training, and drop the halos that lack any of `feature_names`."""
    _validate_halo_masses(sample)
    validate_sample_size(sample)
    sample.validate_features(feature_names)
    if sample.counts_members(feature_names) and not sample.about.origin.boxes:
        validate_mass_limit(sample)
    features = sample.compute_features(feature_names)
    masks = {f"no {name}": np.isfinite(values.to_numpy()) for name, values in features.items()}
    if failing_masks := {reason: mask for reason, mask in masks.items() if not mask.all()}:
        sample = sample.filter_halos(failing_masks)
        validate_sample_size(sample)
    return sample


def validate_sample_size(sample: Sample, min_count: int = MIN_HALOS) -> None:
    """Raise InputError, listing the cuts, if `sample` has fewer than `min_count` halos."""
    if len(sample) >= min_count:
        return
    provenance = sample.about
    cut_summary = "; ".join(
        f"{cut.removed:,} {cut.objects}, {cut.reason}" for cut in provenance.cuts if cut.removed
    )
    hint: Text
    if not provenance.has_members:
        hint = "Relax the cuts, or omit a column with many missing values."
    elif provenance.origin.boxes and not provenance.observed:
        hint = (
            t"Lower {Setting('selection.min_members')}, {Setting('dataset.min_log_mhalo')} or "
            t"{Setting('dataset.min_log_mstar')}."
        )
    else:
        hint = t"Lower {Setting('selection.min_members')} or the mass limit."
    raise InputError(
        t"Too few halos: {len(sample)} are left, and at least {min_count} are required. "
        t"Removed: {cut_summary or 'none'}. {hint}"
    )


def _validate_halo_masses(sample: Sample) -> None:
    provenance = sample.about
    # A table of groups without halo masses has no completeness limit, even after all are cut.
    lacks_masses = np.isnan(sample.y).any() or (
        not len(sample) and provenance.has_members and provenance.complete_above is None
    )
    if provenance.target.is_halo_mass and lacks_masses:
        key = "dataset.columns.halo_mass" if provenance.has_members else "target"
        raise InputError(
            t"Training needs halo masses, and this table has none. Set "
            t"{Setting(key, Placeholder('COLUMN'))}. To estimate the masses instead, use predict."
        )


def _validate_table_selection(catalog: Catalog, selection: Selection) -> None:
    """Raise InputError if `selection` has a setting that cannot apply to a table."""
    default = parse_selection(load_preset("selection", "paper", min_members=selection.min_members))
    allowed_definitions = (catalog.origin.definitions.halo_mass, default.halo_mass)
    is_default = selection.model_copy(update={"halo_mass": default.halo_mass}) == default
    if not is_default or selection.halo_mass not in allowed_definitions:
        raise InputError(
            t"A table defines its members and halo masses, so only "
            t"{Setting('selection.min_members')} applies to it. Declare its definitions with "
            t"{Setting('dataset.definitions.halo_mass')} and "
            t"{Setting('dataset.definitions.membership')}. Other selections require a box."
        )


def _apply_table_cuts(sample: Sample, has_central: Bools) -> Sample:
    """Drop the groups without a usable central, and the satellites below the mass limit."""
    pass_masks = {"no usable central": has_central}
    if np.isfinite(sample.mass_limit).any():
        pass_masks["no mass limit"] = np.isfinite(sample.mass_limit)
        pass_masks["central below the mass limit"] = sample.members.rank(1) >= sample.mass_limit
        members = sample.members.drop_satellites_below(sample.mass_limit)
        galaxy_count = len(members.log_mstar)
        cut_flow = CutFlow(sample.about.origin.name, "galaxies", galaxy_count, [])
        cut_flow.record_cut(len(sample.members.log_mstar) - galaxy_count, "below the mass limit")
        sample = replace(sample, members=members).with_cuts(cut_flow.cuts)
    return sample.filter_halos(pass_masks)
