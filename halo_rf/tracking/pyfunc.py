"""A registered regressor as MLflow loads and serves it. Saved models store this module's name.

An input row is one group. A model of ranks takes their columns, as in `sample.csv`. Any other model
of members takes `members`, a list that starts with the central, and a list for each other member
column that it reads. Halo columns, `mass_limit` and `redshift` are scalars.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array

from halo_rf.catalogs.catalog import (
    UNSPECIFIED,
    Catalog,
    Definitions,
    Origin,
    RequiredData,
    build_frame,
)
from halo_rf.catalogs.members import Members
from halo_rf.errors import InputError, Setting, format_override
from halo_rf.models.card import Card
from halo_rf.models.model import Model
from halo_rf.models.prediction import PredictOptions, predict_catalog
from halo_rf.quantiles import BOUND_LEVELS
from halo_rf.samples.features import MASS_LIMIT, get_required_ranks
from halo_rf.samples.select import compute_requirements
from halo_rf.types import Floats

MEMBERS = "members"
_DEFINITION_PARAMS = ("membership", "stellar_mass", "magnitudes")
_OPTION_PARAMS = ("shift_dex", "extra_scatter_dex", "max_redshift_offset")
_NULL_SCATTER = -1.0  # stands for transfer_scatter_dex=None, since MLflow has no null parameter
_MAX_EXCESS_OVER_CENTRAL_DEX = 0.5


def build_signature(card: Card) -> ModelSignature:
    """Return the input columns, output columns and parameters of the model of `card`."""
    inputs = [ColSpec("double", name) for name in card.columns]
    if _uses_member_lists(card):
        list_names = (MEMBERS, *_get_member_columns(card))
        inputs += [ColSpec(Array(DataType.double), name) for name in list_names]
    else:
        ranks = get_required_ranks(card.member_feature_names)
        inputs += [ColSpec("double", f"sm{rank}") for rank in ranks]
    if card.trained_on.has_members:
        inputs.append(ColSpec("double", MASS_LIMIT, required=card.counts_members))
        inputs.append(ColSpec("double", "redshift", required=False))
    outputs = [ColSpec("double", name) for name in (card.target.name, *BOUND_LEVELS)]
    outputs += [ColSpec("string", name) for name in ("status", *card.labels)]
    outputs += [ColSpec("double", name) for name in ("sigma_stat", "sigma_sys")]
    defaults = PredictOptions.from_defaults()
    params = [ParamSpec(name, "string", UNSPECIFIED) for name in _DEFINITION_PARAMS]
    params += [ParamSpec(name, "double", getattr(defaults, name)) for name in _OPTION_PARAMS]
    params.append(ParamSpec("transfer_scatter_dex", "double", _NULL_SCATTER))
    return ModelSignature(Schema([*inputs]), Schema([*outputs]), ParamSchema(params))


@dataclass(frozen=True)
class _ServedModel:
    """Adapts a `Model` to MLflow's pyfunc interface."""

    model: Model

    def predict(self, frame: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return one row of `predictions.csv`, without its IDs, for each row of `frame`."""
        model, params = self.model, params or {}
        try:
            catalog = _build_catalog(frame, model.card, _parse_definitions(params, model.card))
            options = _parse_options(params)
            table = predict_catalog(model, catalog, options, model.resolve_selection()).table
        except InputError as error:
            message = error.message.format(_format_setting)
            raise MlflowException.invalid_parameter_value(message) from None
        table = table.drop(columns=["halo_id", "n_members", "dataset"], errors="ignore")
        text_dtypes = dict.fromkeys(["status", *model.card.labels], str)
        return table.set_axis(frame.index).astype(text_dtypes)


def _load_pyfunc(data_path: str) -> _ServedModel:
    """Load the model for MLflow, which passes no settings, so HALO_RF_TRUST replaces `trust`."""
    trust = os.environ.get("HALO_RF_TRUST", "").replace(",", " ").split()
    model = Model.load(Path(data_path), trust)
    if model.intervals.any_richness and not _uses_member_lists(model.card):
        # Columns of ranks do not give a group's member count.
        model = replace(model, intervals=model.intervals.any_richness)
    return _ServedModel(model)


def _format_setting(setting: Setting) -> str:
    """Return `setting` as the parameter or column of a request, or else as a Hydra override."""
    prefix, _, name = setting.key.rpartition(".")
    if prefix in ("", "dataset.definitions") and name in (*_DEFINITION_PARAMS, *_OPTION_PARAMS):
        return f"the parameter {format_override(replace(setting, key=name))}"
    if prefix == "dataset.columns" and name in (MASS_LIMIT, "redshift"):
        return f"the column {name}"
    return format_override(setting)


def _parse_options(params: dict[str, Any]) -> PredictOptions:
    """Return the options that a request's `params` set."""
    overrides = {name: params[name] for name in _OPTION_PARAMS if name in params}
    if params.get("transfer_scatter_dex", _NULL_SCATTER) != _NULL_SCATTER:
        overrides["transfer_scatter_dex"] = params["transfer_scatter_dex"]
    # A request does not state whether its data are real, so each response has `trained_on`.
    return PredictOptions.from_defaults(**overrides, allow_mock=True)


def _parse_definitions(params: dict[str, Any], card: Card) -> Definitions:
    """Return the definitions that a request's `params` declare."""
    values = {name: params[name] for name in _DEFINITION_PARAMS if name in params}
    if card.trained_on.origin.magnitudes:
        if "magnitudes" not in values:
            # MLflow drops any parameter that the stored signature lacks, so it cannot be declared.
            values["magnitudes"] = card.magnitude_system
            if values.get("stellar_mass", UNSPECIFIED) == UNSPECIFIED:
                values["stellar_mass"] = card.trained_on.origin.definitions.stellar_mass
        if values["magnitudes"] not in ("ab", "vega", UNSPECIFIED):
            raise InputError(
                f"The parameter magnitudes must be ab or vega, got {values['magnitudes']}. Remove "
                "any 5 log h from the values first."
            )
    return Definitions.parse(values)


def _get_member_columns(card: Card) -> tuple[str, ...]:
    """Return the member columns that the model reads, besides stellar mass."""
    return compute_requirements(RequiredData(), card.features, card.columns).columns


def _uses_member_lists(card: Card) -> bool:
    """Return whether a request holds lists of members, as opposed to columns of ranks."""
    reads_no_rank = card.trained_on.has_members and not get_required_ranks(
        card.member_feature_names
    )
    return card.counts_members or reads_no_rank or bool(_get_member_columns(card))


def _build_catalog(frame: pd.DataFrame, card: Card, definitions: Definitions) -> Catalog:
    """Return a request's `frame` as a Catalog. It holds magnitudes if the model takes them."""
    magnitudes = card.trained_on.origin.magnitudes
    origin = Origin(name="request", magnitudes=magnitudes, definitions=definitions)

    def get_column(name: str) -> Floats:
        return frame[name].to_numpy(float) if name in frame else np.full(len(frame), np.nan)

    ids, halo_columns = np.arange(len(frame)), {name: get_column(name) for name in card.columns}
    if not card.trained_on.has_members:
        return Catalog(kind="halos", origin=origin, halos=build_frame({"id": ids}, halo_columns))
    parse_members = _parse_member_lists if _uses_member_lists(card) else _parse_rank_columns
    members = parse_members(frame, card, origin)
    is_finite = np.isfinite(members.log_mstar)
    galaxies = build_frame(
        {
            "halo_row": members.group[is_finite],
            "log_mstar": origin.from_user_units(members.log_mstar[is_finite]),
            "is_central": members.is_central[is_finite],
        },
        {name: values[is_finite] for name, values in members.columns.items()},
    )
    halos = build_frame(
        {
            "id": ids,
            "log_mhalo": np.full(len(frame), np.nan),
            "mass_limit": origin.from_user_units(get_column(MASS_LIMIT)),
            "redshift": get_column("redshift"),
        },
        halo_columns,
    )
    return Catalog(kind="groups", origin=origin, galaxies=galaxies, halos=halos)


def _parse_member_lists(frame: pd.DataFrame, card: Card, origin: Origin) -> Members:
    """Return the members in the list columns of `frame`, in the user's units."""
    member_counts = np.array([len(values) for values in frame[MEMBERS]], np.int64)

    def concatenate_lists(name: str) -> Floats:
        if [len(values) for values in frame[name]] != member_counts.tolist():
            raise InputError(f"Each list in {name} must have the length of its list in {MEMBERS}.")
        return np.concatenate([np.empty(0), *(np.asarray(values, float) for values in frame[name])])

    columns = {name: concatenate_lists(name) for name in _get_member_columns(card)}
    members = Members.from_counts(member_counts, concatenate_lists(MEMBERS), columns)
    excess_dex = origin.from_user_units(members.log_mstar - members.rank(1)[members.group])
    is_misordered = excess_dex > _MAX_EXCESS_OVER_CENTRAL_DEX
    if not card.trained_on.ranks_by_mass and is_misordered.any():
        raise InputError(
            f"In row {members.group[is_misordered][0]}, a value in {MEMBERS} exceeds the first by "
            f"over {_MAX_EXCESS_OVER_CENTRAL_DEX} dex. Put the central first."
        )
    return members


def _parse_rank_columns(frame: pd.DataFrame, card: Card, origin: Origin) -> Members:
    """Return the members in the columns `smN` of `frame`, in the user's units.

    A rank that the model does not read is filled with the next one, which preserves the order.
    """
    ranks = np.array(get_required_ranks(card.member_feature_names))
    values = frame[[f"sm{rank}" for rank in ranks]].to_numpy(float)
    is_misordered = np.diff(origin.from_user_units(values[:, ranks > 1]), axis=1) > 0
    if is_misordered.any():
        raise InputError(
            f"The satellites in row {is_misordered.any(axis=1).argmax()} are not in rank order. "
            "Put the most massive or brightest in sm2, the next in sm3, and so on."
        )
    is_known = np.logical_and.accumulate(np.isfinite(values), axis=1)
    all_ranks = np.repeat(np.where(is_known, values, np.nan), np.diff(ranks, prepend=0), axis=1)
    return Members.from_counts(np.full(len(frame), ranks[-1]), all_ranks.ravel())
