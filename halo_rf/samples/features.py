"""The inputs of a model. A feature reduces each group's members to one number.

To add a built-in feature, write a factory function here under `@_register_builtin`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from halo_rf.catalogs.catalog import RADIUS, VELOCITY, Origin
from halo_rf.catalogs.members import Members
from halo_rf.config import Count, Settings
from halo_rf.errors import InputError, Setting
from halo_rf.extensions import find_user_function
from halo_rf.types import Floats

MAX_RANK = 1000
MASS_LIMIT = "mass_limit"
_MISSING_RANK_DEX = 0.3  # a missing rank is imputed this far below the mass limit
# Added in quadrature, so that a group of one galaxy has a finite logarithm.
_REDSHIFT_ERROR_KMS, _GALAXY_SIZE_KPC = 30.0, 30.0


@dataclass(frozen=True)
class FeatureInput:
    """The argument of `Feature.compute`: the members, and each group's completeness limit."""

    members: Members
    mass_limit: Floats
    origin: Origin

    @cached_property
    def complete_members(self) -> Members:
        """The centrals, and the satellites above the mass limit."""
        return self.members.drop_satellites_below(self.mass_limit)

    def impute_rank(self, rank: int) -> Floats:
        """Return each group's `log_mstar` at `rank`, or a value below its limit if it has none."""
        imputed_log_mstar = self.mass_limit - _MISSING_RANK_DEX
        return np.where(self.members.counts >= rank, self.members.rank(rank), imputed_log_mstar)


@dataclass(frozen=True)
class Feature:
    """A feature's function, and the data that it reads."""

    compute: Callable[[FeatureInput], Floats]
    description: str
    ranks: Sequence[int] = ()  # the ranks that it reads; empty if it reads all members
    member_columns: tuple[str, ...] = ()  # the columns that it reads, besides stellar mass
    is_logarithmic: bool = True  # a logarithm or a magnitude; otherwise, its units are arbitrary


type _Factory = Callable[..., Feature]
_BUILTIN_FACTORIES: dict[str, _Factory] = {}
_INTEGER_PATTERN = r"([1-9]\d{0,11})"


def _register_builtin(pattern: str) -> Callable[[_Factory], _Factory]:
    """Register a factory whose arguments are the groups of `pattern`. `#` matches an integer."""
    regex = pattern.replace("#", _INTEGER_PATTERN)
    return lambda factory: _BUILTIN_FACTORIES.setdefault(regex, factory)


@_register_builtin("sm#")
def _build_rank(rank: str) -> Feature:
    return Feature(
        lambda groups: groups.origin.to_user_units(groups.impute_rank(int(rank))),
        "the central" if rank == "1" else f"the member of rank {rank}",
        [int(rank)],
    )


@_register_builtin("gap#_#")
def _build_gap(*rank_digits: str) -> Feature:
    first_rank, second_rank = ranks = tuple(map(int, rank_digits))
    if first_rank >= second_rank:
        raise InputError(f"There is no feature gap{'_'.join(rank_digits)}: gapJ_K requires J < K.")

    def compute_gap(groups: FeatureInput) -> Floats:
        gap = groups.impute_rank(first_rank) - groups.impute_rank(second_rank)
        return groups.origin.to_user_units(gap)

    return Feature(compute_gap, f"rank {first_rank} minus rank {second_rank}", ranks)


@_register_builtin("sum#")
def _build_top_sum(member_count: str) -> Feature:
    ranks = range(1, int(member_count) + 1)

    def compute_top_sum(groups: FeatureInput) -> Floats:
        mstar = sum(np.nan_to_num(_convert_to_linear(groups.members.rank(k))) for k in ranks)
        return groups.origin.to_user_units(np.log10(mstar))

    return Feature(compute_top_sum, f"the sum of the top {member_count} members", ranks)


@_register_builtin("total(?:_#kpc)?")
def _build_total(radius_kpc: str | None) -> Feature:
    def compute_total(groups: FeatureInput) -> Floats:
        members = groups.complete_members
        mstar = _sum_within_radius(members, _convert_to_linear(members.log_mstar), radius_kpc)
        return groups.origin.to_user_units(np.log10(mstar))

    aperture = f" within {radius_kpc} kpc" if radius_kpc else ""
    description = f"the sum of all members above the mass limit{aperture}"
    return Feature(compute_total, description, member_columns=(RADIUS,) if radius_kpc else ())


@_register_builtin("richness(?:_#kpc)?")
def _build_richness(radius_kpc: str | None) -> Feature:
    def compute_richness(groups: FeatureInput) -> Floats:
        members = groups.complete_members
        return np.log10(_sum_within_radius(members, np.ones(len(members.log_mstar)), radius_kpc))

    aperture = f" within {radius_kpc} kpc" if radius_kpc else ""
    description = f"log of the number of members above the mass limit{aperture}"
    return Feature(compute_richness, description, member_columns=(RADIUS,) if radius_kpc else ())


@_register_builtin("sigma_v")
def _build_velocity_dispersion() -> Feature:
    def compute_dispersion(groups: FeatureInput) -> Floats:
        members = groups.complete_members
        dispersion = np.where(members.counts > 1, members.summary("std", members[VELOCITY]), 0)
        return np.asarray(np.log10(np.hypot(dispersion, _REDSHIFT_ERROR_KMS)))

    description = "log of the members' velocity dispersion along the line of sight, in km/s"
    return Feature(compute_dispersion, description, member_columns=(VELOCITY,))


@_register_builtin("median_radius")
def _build_median_radius() -> Feature:
    def compute_median_radius(groups: FeatureInput) -> Floats:
        members = groups.complete_members
        return np.asarray(np.log10(np.hypot(members.median(members[RADIUS]), _GALAXY_SIZE_KPC)))

    description = "log of the members' median projected distance from the central, in kpc"
    return Feature(compute_median_radius, description, member_columns=(RADIUS,))


@_register_builtin("rank#:(.+)")
def _build_rank_column(rank: str, column: str) -> Feature:
    return Feature(
        lambda groups: groups.members.rank(int(rank), groups.members[column]),
        f"{column} of the member of rank {rank}",
        [int(rank)],
        member_columns=(column,),
        is_logarithmic=False,
    )


@_register_builtin("(mean|median|sum|min|max|std):(.+)")
def _build_column_statistic(statistic: str, column: str) -> Feature:
    return Feature(
        lambda groups: groups.complete_members.summary(statistic, groups.complete_members[column]),
        f"the {statistic} of {column} over the members above the mass limit",
        member_columns=(column,),
        is_logarithmic=False,
    )


@_register_builtin(MASS_LIMIT)
def _build_mass_limit() -> Feature:
    return Feature(lambda groups: groups.origin.to_user_units(groups.mass_limit), "the mass limit")


def _convert_to_linear(log_mstar: Floats) -> Floats:
    return np.asarray(np.exp(np.log(10) * log_mstar))  # several times faster than 10**x


def _sum_within_radius(members: Members, values: Floats, radius_kpc: str | None) -> Floats:
    """Sum each group's `values` within the projected `radius_kpc`, always with the central's."""
    if radius_kpc:
        radius = np.where(members.is_central, 0, members[RADIUS])
        values = np.where(np.isnan(radius), np.nan, values * (radius <= int(radius_kpc)))
    return np.asarray(np.bincount(members.group, values, len(members)), dtype=float)


def find_builtin_feature(name: str) -> Feature | None:
    """Return the built-in feature `name`, or None if there is none."""
    for regex, factory in _BUILTIN_FACTORIES.items():
        if match := re.fullmatch(regex, name):
            feature = factory(*match.groups())
            if feature.ranks and feature.ranks[-1] > MAX_RANK:
                raise InputError(f"The feature {name} exceeds the maximum rank, {MAX_RANK}.")
            return feature
    return None


def find_feature(name: str) -> Feature:
    """Return the built-in or user-defined feature `name`, or raise InputError."""
    if feature := find_builtin_feature(name):
        return feature
    if function := find_user_function(name, "feature"):
        return Feature(
            lambda groups: function.compute_values(groups.complete_members, len(groups.members)),
            describe_feature(name),
            member_columns=function.needs,
            is_logarithmic=False,
        )
    raise InputError(
        f"There is no feature {name!r}. The features are smK (rank K), gapJ_K, sumN, total, "
        "richness, total_250kpc or richness_250kpc for any radius, sigma_v, median_radius, "
        "rankK:COLUMN, and mean:COLUMN or likewise median, sum, min, max and std. A user-defined "
        "feature is MODULE.FUNCTION. List a column with one value per halo under `columns` of the "
        "features, or in Python in load_catalog's halo_columns."
    )


def describe_feature(name: str) -> str:
    """Return a short description of the feature `name`."""
    feature = find_builtin_feature(name)
    return feature.description if feature else "a user-defined column or function"


def get_required_ranks(feature_names: Sequence[str]) -> list[int]:
    """Return the ranks that `feature_names` read, in ascending order."""
    features = filter(None, map(find_builtin_feature, feature_names))
    return sorted({rank for feature in features for rank in feature.ranks})


def get_max_rank(feature_names: Sequence[str]) -> int:
    """Return the number of members that a group must have for `feature_names`."""
    return max(get_required_ranks(feature_names), default=1)


def validate_feature_names(feature_names: Sequence[str]) -> None:
    """Raise InputError if `feature_names` is empty or has a duplicate."""
    if not feature_names:
        raise InputError(
            t"No features are specified. At least one is required, as in "
            t"{Setting('features.ranks', [1, 2, 7])}."
        )
    for name in feature_names:
        if feature_names.count(name) > 1:
            raise InputError(f"The feature {name} is repeated: list each rank or name once.")


class FeatureSettings(Settings):
    """The settings in `conf/features/`: ranks, then `extra` features, then halo columns."""

    ranks: tuple[Count, ...] = ()
    top: Count | None = Field(default=None, le=MAX_RANK)  # ranks 1 to `top`; overrides `ranks`
    extra: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all features, such as `("sm1", "sm2", "richness")`."""
        ranks = range(1, self.top + 1) if self.top else sorted(self.ranks)
        return (*(f"sm{rank}" for rank in ranks), *self.extra, *self.columns)

    def restrict_to_columns(self) -> Self:
        """Return the settings for a table with one row per halo, which has only `columns`."""
        if self.extra or self.top or not self.columns:
            raise InputError(
                t"A table of halos has no members to compute features from. List its columns, as "
                t"in {Setting('features.columns', ['a', 'b', 'c'])}, and no other features."
            )
        return self.model_copy(update={"ranks": ()})

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        if MASS_LIMIT in self.extra:
            raise InputError(
                t"{MASS_LIMIT} is added to a model's inputs automatically if it varies. Remove it "
                t"from {Setting('features.extra')}."
            )
        member_feature_names = self.names[: len(self.names) - len(self.columns)]
        validate_feature_names(member_feature_names or self.columns)
        for name in member_feature_names:
            find_feature(name)
        return self
