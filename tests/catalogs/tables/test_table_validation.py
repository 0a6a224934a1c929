"""Validation of tables that parse but are invalid, and of valid tables that resemble them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from halo_rf.errors import InputError

UNIQUE_ROWS = "1,n1,11.3\n1,n2,10.4\n2,n3,10.8\n2,n4,9.6\n"
PARENT_TABLE = """#id upid mvir stars
7 {0} 13.5 11.3
8 7 12.0 10.5
9 8 11.2 9.4
12 {0} 12.6 10.9
13 12 11.5 9.8
15 {0} 11.9 10.2
21 99 11.0 9.1
"""


def generate_members(row_count=4000, decimals=1):
    rng = np.random.default_rng(0)
    group = rng.integers(0, row_count // 10, row_count)
    masses = (9 + rng.exponential(0.4, row_count)).round(decimals)
    return pd.DataFrame({"group": group, "stellar_mass": masses}), rng


@pytest.mark.parametrize("galaxy", ["name", None])
@pytest.mark.parametrize("duplicate_rows", [UNIQUE_ROWS, "1,n2,10.4\n"])
def test_duplicate_rows_follow_repeats_setting(
    read_catalog, read_with_hint, list_members, galaxy, duplicate_rows
):
    text, columns = f"group,name,stellar_mass\n{UNIQUE_ROWS}{duplicate_rows}", {"galaxy": galaxy}
    with pytest.raises(InputError, match="name n2 in data row"):
        read_catalog(text, columns=columns)
    catalog = read_with_hint("dataset.repeats=drop", text, columns=columns)
    assert list_members(catalog) == {1: [11.3, 10.4], 2: [10.8, 9.6]}
    assert catalog.cuts[0].removed == duplicate_rows.count("\n")
    assert len(read_with_hint("dataset.repeats=keep", text, columns=columns).galaxies) > 4


def test_single_duplicate_is_detected_despite_row_numbers(read_with_hint):
    frame, rng = generate_members()
    frame["ra"] = rng.uniform(0, 90, len(frame))
    text = pd.concat([frame, frame[7:8]], ignore_index=True).to_csv()
    assert len(read_with_hint("dataset.repeats=drop", text).galaxies) == len(frame)


def test_concatenated_copy_is_detected_from_masses(read_with_hint):
    frame, _ = generate_members(decimals=5)
    assert len(read_with_hint("dataset.repeats=drop", pd.concat([frame] * 2)).galaxies) == len(
        frame
    )


@pytest.mark.parametrize("decimals", [0, 1, 3])
def test_equal_rounded_values_are_not_duplicates(read_catalog, decimals):
    frame, rng = generate_members(decimals=decimals)
    extra_columns = {
        "linear": 10**frame.stellar_mass,
        "halo": 12 + frame.group / 400,
        "colour": rng.normal(size=len(frame)).round(1),
    }
    for table in (frame, frame.assign(**extra_columns)):
        assert len(read_catalog(table).galaxies) == len(frame)


def test_galaxy_ids_may_repeat_across_groups(read_catalog):
    text = "group,n,stellar_mass\n1,1,11\n1,2,10\n2,1,11\n2,2,10\n"
    assert len(read_catalog(text, columns={"galaxy": "n"}).galaxies) == 4


def test_group_split_in_redshift_is_rejected(read_catalog, list_members):
    text = "group,stellar_mass,z\n4,11,0.031\n4,10,0.032\n4,10.8,0.2\n4,9.9,0.201\n"
    with pytest.raises(InputError, match=r"Group 4 .* redshifts 0\.032 and 0\.2,"):
        read_catalog(text, columns={"redshift": "z"})
    assert list_members(read_catalog(text, columns={"redshift": "z"}, max={"z": 0.1})) == {
        4: [11, 10]
    }


def test_photometric_redshift_scatter_is_accepted(read_catalog):
    frame, rng = generate_members()
    frame = frame.assign(group=frame.index // 4, z=rng.normal(0.6, 0.03, len(frame)).round(2))
    assert len(read_catalog(frame, columns={"redshift": "z"}).halos.id) == len(frame) / 4


@pytest.mark.parametrize(("null_id", "ungrouped"), [(-1, None), (0, [0])])
def test_parent_pointers_are_detected_and_resolved(
    read_with_hint, list_members, null_id, ungrouped
):
    catalog = read_with_hint(
        "dataset.columns.parent=upid dataset.columns.galaxy=id",
        PARENT_TABLE.format(null_id),
        columns={"group": "upid", "stellar_mass": "stars", "halo_mass": "mvir"},
        ungrouped=ungrouped,
    )
    assert list_members(catalog) == {7: [11.3, 10.5, 9.4], 12: [10.9, 9.8], 15: [10.2], 99: [9.1]}
    assert_allclose(catalog.halos.log_mhalo, [13.5, 12.6, 11.9, np.nan])
    assert np.flatnonzero(catalog.galaxies.is_central).tolist() == [0, 3, 5]


def test_ungrouped_galaxy_ids_may_equal_group_ids(read_catalog, read_with_hint):
    columns = {"group": "upid", "stellar_mass": "stars"}
    assert (
        len(
            read_with_hint(
                "dataset.ungrouped=[-1]", PARENT_TABLE.format(-1), columns=columns
            ).halos.id
        )
        == 4
    )
    frame, _ = generate_members(decimals=3)
    frame_with_ungrouped = frame.assign(
        id=frame.index, group=frame.group.where(frame.index > 500, -1)
    )
    assert len(read_catalog(frame_with_ungrouped).galaxies) == len(frame) - 501


def test_multiple_of_msun_must_be_declared(read_catalog):
    text, columns = "group,stellar_mass,m\n1,1500,12\n1,3,12\n1,0.2,12\n", {"halo_mass": "m"}
    with pytest.raises(InputError, match=r"Look up the catalogue's unit.*1e6_msun"):
        read_catalog(text, columns=columns)
    with pytest.raises(InputError, match="at least the halo mass"):
        read_catalog(text, columns=columns, units={"stellar_mass": "1e10_msun"})
    catalog = read_catalog(text, columns=columns, units={"stellar_mass": "1e6_msun"})
    assert_allclose(10**catalog.galaxies.log_mstar, [1.5e9, 3e6, 2e5])


@pytest.mark.parametrize(
    ("hint", "mass"), [("dataset.h=null", 10), ("dataset.units.stellar_mass=log_msun_h", 10.301)]
)
def test_unused_h_is_rejected(read_with_hint, list_members, hint, mass):
    assert list_members(read_with_hint(hint, "group,stellar_mass\n1,10\n", h=0.5)) == {1: [mass]}


@pytest.mark.parametrize("limit", [{"mass_limit": -17}, {"columns": {"mass_limit": "limit"}}])
def test_five_log_h_is_removed_from_magnitudes_and_limits(read_with_hint, list_members, limit):
    columns = {"magnitude": "r"} | limit.get("columns", {})
    text, overrides = "group,r,limit\n1,-20,-17\n", limit | {"columns": columns}
    catalog = read_with_hint("dataset.definitions.magnitudes=ab_h", text, h=0.5, **overrides)
    assert list_members(catalog) == {1: [-21.5051]}
    assert_allclose(catalog.origin.to_user_units(catalog.halos.mass_limit), -18.50515)
    assert catalog.origin.definitions.magnitudes == "ab"
