import re
from copy import deepcopy

import numpy as np
import pytest
import yaml
from deepmerge import Merger

from halo_rf.catalogs.catalog import RequiredData
from halo_rf.catalogs.tables.read import read_table
from halo_rf.catalogs.tables.settings import HaloTableSettings, TableSettings
from halo_rf.config import load_preset
from halo_rf.errors import InputError

MERGER = Merger([(dict, "merge")], ["override"], ["override"])


@pytest.fixture(scope="session")
def read_catalog(tmp_path_factory):
    """Read members and hosts, each a path, a table or file content, with the default settings."""
    directory = tmp_path_factory.mktemp("tables")
    presets = {kind: load_preset("dataset", kind) for kind in ("table", "halos")}

    def write_source(source, file_name):
        if not isinstance(source, str | bytes):
            return source
        (directory / file_name).write_bytes(source.encode() if isinstance(source, str) else source)
        return directory / file_name

    def read_catalog(members, hosts=None, required=None, kind="table", **overrides):
        overrides["path"] = write_source(members, "members.csv")
        if hosts is not None:
            overrides["hosts"] = write_source(hosts, "hosts.csv")
        settings_class = TableSettings if kind == "table" else HaloTableSettings
        settings = settings_class.parse(MERGER.merge(deepcopy(presets[kind]), overrides), "dataset")
        return read_table(settings, RequiredData(**required or {}))

    return read_catalog


@pytest.fixture(scope="session")
def read_with_hint(read_catalog):
    """Expect an error that suggests the overrides in `hint`, then read again with them."""

    def read_with_hint(hint, *sources, **overrides):
        with pytest.raises(InputError, match=re.escape(hint)):
            read_catalog(*sources, **overrides)
        overrides = deepcopy(overrides)
        for override in hint.split():
            key, _, text = override.removeprefix("dataset.").partition("=")
            value = yaml.safe_load(text)
            for name in reversed(key.split(".")):
                value = {name: value}
            MERGER.merge(overrides, value)
        return read_catalog(*sources, **overrides)

    return read_with_hint


@pytest.fixture(scope="session")
def list_members():
    """Return each group's members in the user's units, to 4 decimals, with the central first."""

    def list_members(catalog):
        galaxies, ids = catalog.galaxies, catalog.halos.id.tolist()
        is_central = galaxies.get("is_central", np.zeros(len(galaxies), bool))
        members = {group_id: [] for group_id in ids}
        assert len(members) == len(ids)
        for row in np.lexsort([-galaxies.log_mstar, ~is_central]):
            value = catalog.origin.to_user_units(float(galaxies.log_mstar[row]))
            members[ids[galaxies.halo_row[row]]].append(round(value, 4))
        return members

    return list_members
