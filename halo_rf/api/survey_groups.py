"""The result of `find_groups`, with its tables and figures."""

from functools import partial
from typing import TYPE_CHECKING

from halo_rf.errors import InputError
from halo_rf.models.group_catalog import GroupCatalog
from halo_rf.results import Figures, Tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SurveyGroups(GroupCatalog):
    """A `GroupCatalog` that is a `Result`."""

    def get_tables(self) -> Tables:
        """Return `galaxy_masses`, `group_masses` and, with reference masses, `calibration`."""
        tables = {"galaxy_masses": self.galaxies, "group_masses": self.groups}
        if comparison := self.prediction.comparison:
            tables["calibration"] = comparison.scores
        return tables

    def get_figures(self, label: str | None = None) -> Figures:
        """Return the survey's figures. `label` replaces the catalogue's name in their corners."""
        from halo_rf.figures import sky  # Matplotlib is slow to import

        functions = {
            "sky_map": sky.plot_sky_map,
            "wedge": sky.plot_wedge,
            "mass_limit": sky.plot_mass_limit,
            "mass_function": sky.plot_mass_function,
        }
        if self.prediction.comparison:
            functions["calibration"] = sky.plot_calibration
        label = self.label if label is None else label
        return {name: partial(function, self, label) for name, function in functions.items()}

    def figure(self, name: str, label: str | None = None) -> Figure:
        """Draw the figure `name`, which is a key of `get_figures`, with `label` in its corner."""
        figures = self.get_figures(label)
        if name not in figures:
            raise InputError(f"There is no figure {name!r}. Choose from {', '.join(figures)}.")
        return figures[name]()
