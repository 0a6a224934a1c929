"""Dark-matter halo masses from member galaxies, after Zhou & Han 2022 (arXiv:2203.15222).

>>> import halo_rf
>>> sample = halo_rf.select_sample(halo_rf.load_catalog("mock"))
>>> halo_rf.search_subsets(sample).table.head()
"""

from importlib import import_module
from typing import TYPE_CHECKING

from halo_rf.errors import InputError

if TYPE_CHECKING:
    from halo_rf.api.catalogs import load_catalog, select_sample
    from halo_rf.api.outputs import draw, log
    from halo_rf.api.prediction import find_groups, load_model, predict
    from halo_rf.api.workflows import compare, fit, report, search_subsets, tune
    from halo_rf.catalogs.catalog import Catalog
    from halo_rf.extensions import feature, target
    from halo_rf.models.model import Model
    from halo_rf.samples.sample import Sample
    from halo_rf.search.result import SearchResult

__all__ = [
    "Catalog",
    "InputError",
    "Model",
    "Sample",
    "SearchResult",
    "compare",
    "draw",
    "feature",
    "find_groups",
    "fit",
    "load_catalog",
    "load_model",
    "log",
    "predict",
    "report",
    "search_subsets",
    "select_sample",
    "target",
    "tune",
]
_EXPORTS = {
    "api.catalogs": ("load_catalog", "select_sample"),
    "api.outputs": ("draw", "log"),
    "api.prediction": ("find_groups", "load_model", "predict"),
    "api.workflows": ("compare", "fit", "report", "search_subsets", "tune"),
    "catalogs.catalog": ("Catalog",),
    "extensions": ("feature", "target"),
    "models.model": ("Model",),
    "samples.sample": ("Sample",),
    "search.result": ("SearchResult",),
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `halo-rf --help` imports no large library.
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"halo_rf.{module}"), name)
    raise AttributeError(f"module 'halo_rf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
