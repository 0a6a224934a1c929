"""Selections: the rules that assign the galaxies of a box to groups.

To add one, subclass `Selection`, list it in `_SELECTION_CLASSES` and write
`conf/selection/NAME.yaml`.
"""

from collections.abc import Mapping
from typing import Any

from halo_rf.config import parse_one_of
from halo_rf.samples.selections.base import Selection
from halo_rf.samples.selections.learnt import LearntSelection
from halo_rf.samples.selections.paper import PaperSelection
from halo_rf.samples.selections.survey import SurveySelection

__all__ = ["Selection", "parse_selection"]

_SELECTION_CLASSES: dict[str, type[Selection]] = {
    "learnt": LearntSelection,
    "paper": PaperSelection,
    "survey": SurveySelection,
}


def parse_selection(values: Mapping[str, Any]) -> Selection:
    """Validate the `values` of a file in `conf/selection/`."""
    return parse_one_of(_SELECTION_CLASSES, values, "selection", "name")
