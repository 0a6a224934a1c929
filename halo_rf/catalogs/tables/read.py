"""The entry point that reads a table of galaxies or of halos into a Catalog."""

from dataclasses import replace

import numpy as np

from halo_rf.catalogs.catalog import Catalog, CutFlow, Origin, RequiredData, build_frame
from halo_rf.catalogs.tables import selection
from halo_rf.catalogs.tables.cells import parse_measurements
from halo_rf.catalogs.tables.duplicates import find_duplicate_rows
from halo_rf.catalogs.tables.galaxies import GalaxyTableReader
from halo_rf.catalogs.tables.ids import parse_ids
from halo_rf.catalogs.tables.settings import HaloTableSettings, TableSettings
from halo_rf.types import Progress, ignore_progress

_PROGRESS_LABEL = "Reading the table"


def read_table(
    settings: TableSettings | HaloTableSettings,
    required: RequiredData,
    progress: Progress = ignore_progress,
) -> Catalog:
    """Read a table as groups, a survey, a box or halos, and count the rows that each cut removes.

    A group is retained even if all its galaxies are removed. A group whose marked central is
    removed has no central: a satellite is never promoted.
    """
    progress(_PROGRESS_LABEL, 0, 1)
    if isinstance(settings, HaloTableSettings):
        catalog = _read_halo_table(settings, required)
    else:
        catalog = GalaxyTableReader(settings, required).read_catalog()
    progress(_PROGRESS_LABEL, 1, 1)
    return replace(catalog, cuts=tuple(cut for cut in catalog.cuts if cut.removed))


def _read_halo_table(settings: HaloTableSettings, required: RequiredData) -> Catalog:
    """Return a Catalog of kind `halos` with the columns in `required.halo_columns`."""
    table, id_name = selection.read_file(settings, required, "halos"), settings.columns.id
    row_count = len(table.frame)
    columns = table.parse_numeric_columns(settings.sentinels) if required.all_columns else {}
    for name in required.halo_columns:
        column = table.get_column(name, "target", "features.columns")
        columns[name] = parse_measurements(column, settings.sentinels)
    id_column = table.get_column(id_name, "dataset.columns.id") if id_name else None
    ids = np.arange(row_count) if id_column is None else parse_ids(id_column)

    cut_flow = CutFlow(settings.name, "halos", row_count, [])
    cut_flow.record_cut(table.commented_row_count, selection.COMMENT_REASON)
    for reason, row_mask in selection.evaluate_bounds(settings, [table])["halos"]:
        cut_flow.apply_cut(row_mask, reason)
    if columns:  # a duplicated halo could be in both the training set and the test set
        key_values = max(columns.values(), key=lambda values: len(np.unique(values[:1000])))
        single_group = np.where(cut_flow.mask, 0, -1)
        is_duplicate = find_duplicate_rows(table, settings, id_column, single_group, key_values)
        cut_flow.apply_cut(~is_duplicate, selection.DUPLICATE_REASON)
    selection.validate_rows_remain(cut_flow, table)

    return Catalog(
        kind="halos",
        origin=Origin(name=settings.name, source=settings.source),
        halos=build_frame({"id": ids}, columns)[cut_flow.mask].reset_index(drop=True),
        cuts=tuple(cut_flow.cuts),
    )
