"""A regressor's card: its training data, and the ranges in which it is valid, as plain data."""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, Self

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import UNSPECIFIED
from halo_rf.config import Settings
from halo_rf.identity import is_close, is_close_to_any
from halo_rf.models.estimators import Estimator
from halo_rf.models.intervals import Curve
from halo_rf.samples.features import get_max_rank
from halo_rf.samples.sample import Provenance, Sample
from halo_rf.targets import Target
from halo_rf.types import Bools, Floats

type Range = tuple[float, float]

_FINGERPRINT_HALO_COUNT = 50
_MAX_NAME_LENGTH = 200  # Postgres allows 256
_BAND_BIN_COUNT = 8
_MIN_BAND_HALOS = 100  # the minimum halo count for a band's width at each knot
_BAND_MARGIN_FRACTION = 0.125  # of the feature's full range
# The width and the minimum halo count of the mass bin just above the completeness limit.
_COMPLETENESS_BIN_DEX, _MIN_COMPLETENESS_BIN_HALOS = 0.2, 10


class FeatureBand(Settings):
    """The training range of a feature, as a function of the estimate.

    Features that are individually in range can be jointly out of distribution, as for a massive
    central with only dwarf satellites. Such a group lies outside the band of at least one feature.
    """

    low: Curve
    high: Curve

    @classmethod
    def fit(cls, values: Floats, estimates: Floats) -> Self:
        """Return the running median of `values`, plus its local extreme residuals and a margin."""
        edges = np.linspace(estimates.min(), estimates.max(), _BAND_BIN_COUNT + 1)[1:-1]
        bin_indices = np.digitize(estimates, edges)
        medians = pd.DataFrame({"knots": estimates, "values": values}).groupby(bin_indices).median()
        median_curve = Curve(knots=tuple(medians["knots"]), values=tuple(medians["values"]))
        residuals = values - median_curve(estimates)
        margin = _BAND_MARGIN_FRACTION * np.ptp(values)
        min_count = min(_MIN_BAND_HALOS, len(values))
        minima, maxima = [], []
        for bin_index, knot, median in medians.itertuples():
            is_local = bin_indices == bin_index
            is_local[np.argpartition(np.abs(estimates - knot), min_count - 1)[:min_count]] = True
            minima.append(median + residuals[is_local].min() - margin)
            maxima.append(median + residuals[is_local].max() + margin)
        return cls(
            low=Curve(knots=median_curve.knots, values=tuple(minima)),
            high=Curve(knots=median_curve.knots, values=tuple(maxima)),
        )

    def find_outliers(self, values: Floats, estimates: Floats) -> Bools:
        """Return a mask of the `values` that lie outside the band at their `estimates`."""
        return (values < self.low(estimates)) | (values > self.high(estimates))


class Card(Settings):
    """A regressor's metadata. The field names are stored; `log_mhalo` and dex mean any target."""

    features: tuple[str, ...]
    columns: tuple[str, ...]  # the features that are halo columns
    context: tuple[str, ...]  # further inputs, after the features
    counts_members: bool  # the estimate depends on the mass limit and the membership rule
    estimator: dict[str, Any]
    trained_on: Provenance
    n_halos: int
    rmse_dex: float  # out of fold
    scatter_dex: float  # the same, without the tail due to satellites misclassified as centrals
    log_mhalo_range: Range
    feature_ranges: dict[str, Range]
    bands: dict[str, FeatureBand]
    limit_range: Range | None  # as `log_mstar`; None if the training table declared no limit
    redshift_range: Range | None
    ceiling: float | None  # the maximum output of an estimator that saturates, as a forest does
    known_halos: dict[str, float]  # a fingerprint of the training data: a few targets, by halo ID
    known_inputs: tuple[float, ...] = ()  # `_get_first_input` of the same halos
    least_central: float | None = None  # as `log_mstar`; see `_compute_min_central_mass`
    requires_magnitude_system: bool = True  # declared in training, to apply to other catalogues

    @classmethod
    def from_sample(
        cls, sample: Sample, feature_names: Sequence[str], estimator: Estimator, out_of_fold: Floats
    ) -> Self:
        """Return the card of `estimator` on `sample`, given its `out_of_fold` estimates."""
        true_values = sample.y
        features = {name: x.to_numpy() for name, x in sample.features(feature_names).items()}
        redshifts = sample.redshift[np.isfinite(sample.redshift)]
        known_indices = range(0, len(sample), 1 + len(sample) // _FINGERPRINT_HALO_COUNT)
        rmse = float(np.sqrt(np.mean((out_of_fold - true_values) ** 2)))
        half_width = np.ptp(np.quantile(out_of_fold - true_values, [0.16, 0.84])) / 2
        # A single feature has no joint distribution to validate.
        band_names = feature_names if len(feature_names) > 1 else ()
        return cls(
            features=tuple(feature_names),
            columns=tuple(filter(sample.is_column, feature_names)),
            context=sample.get_context_names(feature_names),
            counts_members=sample.about.observed or sample.counts_members(feature_names),
            estimator=estimator.config,
            trained_on=sample.about,
            n_halos=len(sample),
            rmse_dex=rmse,
            scatter_dex=min(rmse, half_width) if sample.about.observed else rmse,
            log_mhalo_range=_compute_range(true_values),
            feature_ranges={name: _compute_range(features[name]) for name in feature_names},
            bands={name: FeatureBand.fit(features[name], out_of_fold) for name in band_names},
            limit_range=_compute_limit_range(sample),
            redshift_range=_compute_range(redshifts) if len(redshifts) else None,
            ceiling=float(out_of_fold.max()) if estimator.has_bounded_predictions else None,
            known_halos={str(sample.halo_id[i]): float(true_values[i]) for i in known_indices},
            known_inputs=tuple(_get_first_input(sample, feature_names)[known_indices]),
            least_central=_compute_min_central_mass(sample),
        )

    @property
    def target(self) -> Target:
        """The quantity that the model estimates."""
        return self.trained_on.target

    @property
    def member_feature_names(self) -> list[str]:
        """The names of the features that are computed from the members."""
        return [name for name in self.features if name not in self.columns]

    @property
    def name(self) -> str:
        """The registered name. Models that share it have the same features and target."""
        provenance, origin = self.trained_on, self.trained_on.origin
        band = re.sub(rf"{UNSPECIFIED}|\W", "", origin.definitions.stellar_mass, flags=re.ASCII)
        parts = [f"{origin.name}_{band}mag" if origin.magnitudes else origin.name]
        if provenance.has_members:
            parts += [provenance.selection, origin.definitions.halo_mass]
        if not (self.target.is_halo_mass and provenance.has_members):
            parts.append(self.target.name)
        full_name = "-".join([*parts, "_".join(self.features)])
        sanitized_name = re.sub(r"[^\w.-]", "_", full_name, flags=re.ASCII)[:_MAX_NAME_LENGTH]
        if sanitized_name == full_name:
            return full_name
        # The hash distinguishes names that differ only in replaced or truncated characters.
        return f"{sanitized_name}-{sha256(full_name.encode()).hexdigest()[:6]}"

    @property
    def compatibility_tags(self) -> dict[str, str]:
        """The tags that must be equal for versions of one name to be interchangeable."""
        origin, selection = self.trained_on.origin, self.trained_on.selection_settings
        limits = self.limit_range if self.counts_members else None
        return {
            "model": self.estimator["name"],
            "stellar_mass": origin.definitions.stellar_mass,
            "magnitudes": self.magnitude_system,
            "membership": origin.definitions.membership,
            "centres": selection.get("centres", "halos"),
            "mstar_factor": ", ".join(f"{box.mstar_factor:g}" for box in origin.boxes),
            "noise_dex": f"{selection.get('noise_dex', 0):g}",
            "mass_limit": _format_range(limits and sorted(map(origin.to_user_units, limits))),
            "rank_1": "most massive" if self.trained_on.ranks_by_mass else "central",
            "redshift": _format_range(self.redshift_range, decimals=1),
        }

    @property
    def magnitude_system(self) -> str:
        """The magnitude system of training: ab, vega or unspecified."""
        return self.trained_on.origin.definitions.magnitudes

    @property
    def required_member_count(self) -> int:
        """The minimum member count for which the inputs are defined."""
        if self.counts_members or not self.trained_on.has_members:
            return self.trained_on.min_members
        return get_max_rank(self.member_feature_names)

    @property
    def min_estimate(self) -> float:
        """The minimum valid estimate.

        Below it, the incompleteness of the training halos would bias a halo mass high.
        """
        if not self.target.is_halo_mass:
            return self.log_mhalo_range[0] - self.rmse_dex
        return (self.trained_on.complete_above or self.log_mhalo_range[0]) + 2 * self.scatter_dex

    @property
    def max_estimate(self) -> float:
        """The maximum valid estimate. Above it, a forest's estimate is only a lower limit."""
        if not self.target.is_halo_mass:
            return self.log_mhalo_range[1] + self.rmse_dex
        return np.inf if self.ceiling is None else self.ceiling - self.scatter_dex

    @property
    def labels(self) -> dict[str, str]:
        """The constant columns that identify this model in a table of predictions."""
        origin = self.trained_on.origin
        definition = {"mass_definition": origin.definitions.halo_mass}
        return (definition if self.target.is_halo_mass else {}) | {"trained_on": origin.name}

    def get_target_values(self, sample: Sample) -> Floats:
        """Return this model's target for each halo of `sample`; NaN where it is not known."""
        if self.target.is_halo_mass:
            return sample.log_mhalo
        values = sample.get_column(self.target.name)
        return np.full(len(sample), np.nan) if values is None else values

    def overlaps_training_data(self, sample: Sample) -> bool:
        """Return whether `sample` contains training halos, on which scores are optimistic."""
        true_values = self.get_target_values(sample)
        row_mask = is_close_to_any(true_values, list(self.known_halos.values()))
        id_value_pairs = zip(map(str, sample.halo_id[row_mask]), true_values[row_mask], strict=True)
        matched_ids = {
            halo_id
            for halo_id, value in id_value_pairs
            if is_close(value, self.known_halos.get(halo_id, np.nan))
        }
        # With rounded values and sequential IDs, another catalogue can have a few false matches.
        return len(matched_ids) > max(1, len(self.known_halos) // 10)

    def is_training_table(self, sample: Sample) -> bool:
        """Return whether `sample` holds the training groups, unmodified, and no others."""
        removed_count = sum(cut.removed for cut in self.trained_on.cuts if cut.objects == "halos")
        if len(sample) > self.n_halos + removed_count or not self.overlaps_training_data(sample):
            return False
        is_unmodified = is_close_to_any(self.known_inputs, _get_first_input(sample, self.features))
        return bool(is_unmodified.sum() >= 0.9 * len(is_unmodified))

    def describe(self) -> str:
        """Return the model's definitions and the range of its estimates, as aligned lines."""
        provenance, origin, target = self.trained_on, self.trained_on.origin, self.target
        definitions, target_range = origin.definitions, _format_range(self.log_mhalo_range)
        lines = {
            "Model": f"{self.estimator['name']} on {'+'.join(self.features)}",
            "Trained on": f"{self.n_halos:,} halos of {provenance.label}",
        }
        if target.is_halo_mass:
            lines["Halo mass"] = f"{definitions.halo_mass}, in log10 Msun; {target_range}"
        else:
            lines["Target"] = f"{target.name}; {target_range}"
        if provenance.has_members:
            lines["Trained on"] += f", selection={provenance.selection}"
            lines["Redshift"] = _format_range(self.redshift_range)
            if origin.magnitudes:
                lines["Band"] = f"{definitions.stellar_mass}, system {self.magnitude_system}"
            else:
                lines["Stellar aperture"] = definitions.stellar_mass
            lines["Members"] = definitions.membership
        lines["Out-of-fold RMSE"] = target.format_error(self.rmse_dex)
        quantity_name = "masses" if target.is_halo_mass else "values"
        lines[f"Gives {quantity_name} above"] = _format_range([self.min_estimate])
        if self.max_estimate < np.inf:
            lines["and below"] = _format_range([self.max_estimate])
        if self.counts_members and self.limit_range:
            limits = sorted(map(origin.to_user_units, self.limit_range))
            lines["Mass limits"] = _format_range(limits)
        upper_bound = min(self.max_estimate, self.log_mhalo_range[1] - 2 * self.scatter_dex)
        is_undeclared = not self.limit_range or definitions.membership == UNSPECIFIED
        if target.is_halo_mass and self.min_estimate >= upper_bound:
            lines["Warning"] = "few groups or none will get a mass. Train on more complete halos."
        elif self.counts_members and is_undeclared:
            lines["Warning"] = "to predict, first declare the table's mass limit and membership."
        return "\n".join(f"{heading + ':':<20}{text}" for heading, text in lines.items())

    __repr__ = __str__ = describe


def _get_first_input(sample: Sample, feature_names: Sequence[str]) -> Floats:
    """Return each central's stellar mass or, for a table of halos, the first feature."""
    if sample.about.has_members:
        return sample.members.rank(1)
    return sample.require_column(feature_names[0])


def _compute_min_central_mass(sample: Sample) -> float | None:
    """Return the median central `log_mstar` at the completeness limit, for observed centres.

    In a box without low-mass halos, a fainter central is usually a misclassified satellite of a
    cluster. In a survey it is usually the central of a low-mass halo, which training lacked.
    """
    provenance = sample.about
    if not provenance.observed or provenance.selection_settings.get("centres") == "halos":
        return None
    excess_dex = sample.log_mhalo - (provenance.complete_above or 0)
    is_in_bin = (excess_dex > 0) & (excess_dex < _COMPLETENESS_BIN_DEX)
    if is_in_bin.sum() < _MIN_COMPLETENESS_BIN_HALOS:
        return None
    return float(np.median(sample.members.rank(1)[is_in_bin]))


def _compute_limit_range(sample: Sample) -> Range | None:
    """Return the range of mass limits in training, as `log_mstar`; None if any is unknown."""
    if (limits := sample.about.selection_settings.get("mass_limit")) is not None:
        return _compute_range(sample.about.origin.from_user_units(np.array(limits, dtype=float)))
    return None if np.isnan(sample.mass_limit).any() else _compute_range(sample.mass_limit)


def _compute_range(values: Floats) -> Range:
    return float(values.min()), float(values.max())


def _format_range(values: Sequence[float] | None, decimals: int = 2) -> str:
    """Return one value as `1.00`, two distinct values as `1.00 to 2.00`, or None as unspecified."""
    if values is None:
        return UNSPECIFIED
    is_fixed_point = all(value == 0 or 0.001 < abs(value) < 1e5 for value in values)
    texts = (f"{value:.{decimals}f}" if is_fixed_point else f"{value:.3g}" for value in values)
    return " to ".join(dict.fromkeys(texts))
