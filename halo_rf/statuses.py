"""The `status` column of every table of estimates: why a row has no estimate."""

from collections.abc import Mapping
from enum import IntEnum, auto

import numpy as np
import pandas as pd

from halo_rf.quantiles import QuantilePrediction
from halo_rf.types import Bools, Floats, Ints


class Status(IntEnum):
    """A row's status (docs/predicting.md, docs/groups.md). Its value is its categorical code."""

    OK = 0
    DUPLICATE = auto()
    MISSING_VALUE = auto()
    CUT = auto()
    NO_CENTRAL = auto()
    NO_MASS_LIMIT = auto()
    TOO_SHALLOW = auto()
    TOO_FEW_MEMBERS = auto()
    TOO_WIDE = auto()
    REDSHIFT_OUT_OF_RANGE = auto()
    MISSING_FEATURE = auto()
    BELOW_MASS_RANGE = auto()
    ABOVE_MASS_RANGE = auto()
    BELOW_TARGET_RANGE = auto()
    ABOVE_TARGET_RANGE = auto()
    FEATURES_OUT_OF_RANGE = auto()

    @property
    def label(self) -> str:
        """The text in a table's `status` column."""
        return self.name.lower()


def select_status(conditions: Mapping[Status, Bools], default: Status | Ints = Status.OK) -> Ints:
    """Return each row's code: the first status whose mask in `conditions` is true, or `default`."""
    return np.select(list(conditions.values()), list(conditions), default)


def build_status_column(status_codes: Ints) -> pd.Categorical[str]:
    """Return the labels of `status_codes` as a categorical column."""
    return pd.Categorical.from_codes(status_codes, pd.Index([status.label for status in Status]))


def get_status_codes(table: pd.DataFrame) -> Ints:
    """Return the codes of the `status` column of `table`."""
    return np.asarray(table["status"].cat.codes)


def count_statuses(table: pd.DataFrame) -> dict[Status, int]:
    """Return the row count of each status that occurs in `table`."""
    counts = np.bincount(get_status_codes(table))
    return {Status(code): int(count) for code, count in enumerate(counts) if count}


def build_estimate_table(
    estimates: QuantilePrediction,
    sigma_stat: Floats,
    sigma_sys: Floats | float,
    status_codes: Ints,
    target_name: str = "log_mhalo",
) -> pd.DataFrame:
    """Return a table of `estimates`, their errors and `status`. Only `ok` rows hold numbers."""
    is_ok = status_codes == Status.OK
    columns = {
        **estimates.to_columns(target_name),
        "sigma_stat": sigma_stat,
        "sigma_sys": sigma_sys,
    }
    masked_columns = {name: np.where(is_ok, values, np.nan) for name, values in columns.items()}
    return pd.DataFrame({**masked_columns, "status": build_status_column(status_codes)}, copy=False)
