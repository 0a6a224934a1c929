"""Loading a model of either kind from its directory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from halo_rf.models.model import Model
from halo_rf.models.storage import is_model_directory

if TYPE_CHECKING:
    from halo_rf.models.finder_model import FinderModel


def load_model_directory(
    directory: Path, trust: Sequence[str] = (), uri: str | None = None
) -> Model | FinderModel:
    """Load the regressor or finder in `directory`, and record `uri` as its source.

    Code outside scikit-learn is imported only if `trust` names it.
    """
    if not is_model_directory(directory):
        # The finder imports Numba, which a regressor does not need.
        from halo_rf.finder.model import is_survey_model, read_survey_model
        from halo_rf.models.finder_model import FinderModel

        if is_survey_model(directory):
            return replace(FinderModel.from_survey_model(read_survey_model(directory)), uri=uri)
    return replace(Model.load(directory, trust), uri=uri)
