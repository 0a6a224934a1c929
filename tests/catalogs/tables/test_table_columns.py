"""Units, missing values, the hosts file, centrals and cuts."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from halo_rf.errors import InputError

MEMBERS = """id,group,stellar_mass,flag,z
1,A,10.5,1,0.10
2,A,11.0,0,0.12
3,A,9.0,0,0.90
4,B,10.0,1,0.30
5,B,9.5,0,-99
6,C,10.2,0,0.50
"""
HOSTS = """Group,M,bcg,m_bcg,n,z
B,12.5,4,10.8,2,0.3
A,13.5,1,11.4,99,0.1
D,12.0,9,10.1,1,0.2
"""
NAN = np.nan


def summarize_cuts(catalog):
    return {cut.reason: (cut.objects, cut.removed, cut.left) for cut in catalog.cuts}


@pytest.mark.parametrize(
    ("unit", "stellar_mass", "halo_mass"),
    [
        ("log_msun", 11, 13),
        ("msun", 1e11, 1e13),
        ("log_msun_h", 10.69897, 12.69897),
        ("msun_h", 5e10, 5e12),
        ("1e10_msun", 10, 1000),
        ("1e10_msun_h", 5, 500),
        ("10^9 solMass", 100, 10**4),
        ("dex(1e10 Msun)", 1, 3),
        ("Msun/h2", 2.5e10, 2.5e12),
        ("kg", 1.98840987e41, 1.98840987e43),
    ],
)
def test_mass_units_convert_to_log_msun(read_catalog, unit, stellar_mass, halo_mass):
    catalog = read_catalog(
        f"group,stellar_mass,m,limit\n1,{stellar_mass},{halo_mass},{stellar_mass}\n",
        columns={"halo_mass": "m", "mass_limit": "limit"},
        units={"stellar_mass": unit, "halo_mass": unit},
        h=0.5 if "h" in unit else None,
    )
    assert_allclose(
        [catalog.galaxies.log_mstar, catalog.halos.mass_limit, catalog.halos.log_mhalo],
        [[11], [11], [13]],
    )


@pytest.mark.parametrize(
    ("values", "unit", "hint"),
    [
        ([3e10, 1e9], "log_msun", "dataset.units.stellar_mass=msun, or msun_h"),
        ([0.03, 0.4, 9.0], "log_msun", "Look up the catalogue's unit"),
        ([10.5, 9.0], "msun", "stellar_mass=log_msun"),
        (np.linspace(9, 11.5, 12), "1e10_msun", "stellar_mass=log_msun"),
        (
            [10.5, 9.0, 88],
            "log_msun",
            "If 88 marks a missing value, set dataset.sentinels=[88,-9999,",
        ),
        ([-21.5, -19], "log_msun", "dataset.columns.magnitude"),
    ],
)
def test_mass_range_error_suggests_fix(read_catalog, values, unit, hint):
    text = "group,stellar_mass\n" + "".join(f"1,{value}\n" for value in values)
    with pytest.raises(InputError, match=re.escape(hint)):
        read_catalog(text, units={"stellar_mass": unit})


@pytest.mark.parametrize("null_text", ["", "0", "-99", "99", "-999", "99.99", "-1", "nan", "inf"])
@pytest.mark.parametrize("unit", ["log_msun", "1e10_msun"])
def test_missing_masses_are_counted_and_groups_retained(read_catalog, null_text, unit):
    halo_mass = 13 if unit == "log_msun" else 1000
    catalog = read_catalog(
        f"group,stellar_mass,m\n1,10,{halo_mass}\n1,{null_text},{null_text}\n2,{null_text},{null_text}\n",
        columns={"halo_mass": "m"},
        units={"stellar_mass": unit, "halo_mass": unit},
    )
    assert catalog.halos.id.tolist() == [1, 2]
    assert_array_equal(catalog.halos.log_mhalo, [13, NAN])
    assert summarize_cuts(catalog) == {
        "no stellar mass (blank, zero or a sentinel)": ("galaxies", 2, 1)
    }


def test_magnitudes_rank_brightest_first(read_catalog, list_members):
    text = "group,Mr\n" + "".join(f"1,{m}\n" for m in [-19, -22.5, 99, -99, 0, 1e37])
    catalog = read_catalog(text, columns={"magnitude": "mr"}, mass_limit=-20)
    assert list_members(catalog) == {1: [-22.5, -19]}
    assert catalog.galaxies.log_mstar.tolist() == [7.6, 9]
    assert catalog.halos.mass_limit.tolist() == [8]


def test_groups_use_shallowest_limit_and_median_redshift(read_catalog):
    catalog = read_catalog(MEMBERS, columns={"mass_limit": "stellar_mass", "redshift": "z"})
    assert catalog.halos.mass_limit.tolist() == [11.0, 10.0, 10.2]
    assert catalog.halos.redshift.tolist() == [0.12, 0.3, 0.5]
    assert len(catalog.galaxies) == 6  # the limit is not applied here


def test_table_settings_apply_to_all_groups(read_catalog):
    catalog = read_catalog(MEMBERS, name="cosmos", redshift=0.2, definitions={"halo_mass": "M200c"})
    assert (catalog.origin.name, catalog.origin.redshift) == ("cosmos", 0.2)
    assert catalog.origin.definitions.halo_mass == "200c"
    assert catalog.halos.redshift.tolist() == [0.2] * 3
    assert "is_central" not in catalog.galaxies
    assert np.isnan([catalog.halos.log_mhalo, catalog.halos.mass_limit]).all()


def test_hosts_columns_override_member_columns(read_catalog):
    catalog = read_catalog(MEMBERS, HOSTS, columns={"halo_mass": "m", "redshift": "z"})
    assert_array_equal(catalog.halos.log_mhalo, [13.5, 12.5, NAN])
    assert_array_equal(catalog.halos.redshift, [0.1, 0.3, NAN])
    assert summarize_cuts(catalog) == {"in the hosts file only": ("halos", 1, 3)}
    assert read_catalog(MEMBERS, HOSTS, columns={"redshift": "members.z"}).halos.redshift[2] == 0.5


@pytest.mark.parametrize("columns", [{"central": "flag"}, {"central_id": "bcg", "galaxy": "id"}])
def test_marked_central_outranks_more_massive_satellite(read_catalog, list_members, columns):
    catalog = read_catalog(MEMBERS, HOSTS, columns=columns)
    assert list_members(catalog)["A"] == [10.5, 11.0, 9.0]
    assert np.flatnonzero(catalog.galaxies.is_central).tolist() == [0, 3]


@pytest.mark.parametrize(
    ("central_flag", "satellite_flag", "value"),
    [("0", "2", 0), ("1.0", "", True), ("Y", "N", 1), ("BCG", "sat", "bcg")],
)
def test_central_value_matches_equivalent_flags(read_catalog, central_flag, satellite_flag, value):
    text = f"group,stellar_mass,type\n1,11,{satellite_flag}\n1,10,{central_flag}\n"
    catalog = read_catalog(text, columns={"central": "type"}, central_value=value)
    assert catalog.galaxies.is_central.tolist() == [False, True]


def test_unusable_central_is_not_replaced_by_satellite(read_catalog):
    catalog = read_catalog(MEMBERS.replace("10.5", "-99"), columns={"central": "flag"})
    assert catalog.halos.id[catalog.galaxies.halo_row[catalog.galaxies.is_central]].tolist() == [
        "B"
    ]


def test_central_mass_appends_centrals_from_hosts(read_catalog, list_members):
    catalog = read_catalog(MEMBERS, HOSTS, columns={"central_mass": "m_bcg", "halo_mass": "m"})
    expected = {"A": [11.4, 11.0, 10.5, 9.0], "B": [10.8, 10.0, 9.5], "C": [10.2], "D": [10.1]}
    assert list_members(catalog) == expected
    assert catalog.halos.id[catalog.galaxies.halo_row[catalog.galaxies.is_central]].tolist() == [
        "A",
        "B",
        "D",
    ]
    assert_array_equal(catalog.halos.log_mhalo, [13.5, 12.5, NAN, 12.0])
    assert catalog.cuts == ()


def test_member_cuts_retain_groups(read_catalog, list_members):
    catalog = read_catalog(MEMBERS, max={"Z": 0.3}, min={"z": 0.12})
    assert list_members(catalog) == {"A": [11.0], "B": [10.0], "C": []}
    assert summarize_cuts(catalog) == {
        "no value of z to cut on": ("galaxies", 1, 5),
        "z below 0.12": ("galaxies", 1, 4),
        "z above 0.3": ("galaxies", 2, 2),
    }


@pytest.mark.parametrize("cut", [{"min": {"n": 3}}, {"max": {"hosts": {"z": 0.2}}}])
def test_host_cuts_remove_groups(read_catalog, list_members, cut):
    catalog = read_catalog(MEMBERS, HOSTS, **cut)
    assert list_members(catalog) == {"A": [11.0, 10.5, 9.0]}
    assert summarize_cuts(catalog)["no row in the hosts file to cut on"] == ("halos", 1, 2)
    assert summarize_cuts(catalog)["in a group that was removed"] == ("galaxies", 3, 3)


def test_min_log_mhalo_retains_groups_without_mass(read_catalog, list_members):
    catalog = read_catalog(MEMBERS, HOSTS, columns={"halo_mass": "m"}, min_log_mhalo=13)
    assert list_members(catalog) == {"A": [11.0, 10.5, 9.0], "C": [10.2]}


def test_cut_selects_one_snapshot(read_catalog):
    members = "group,stellar_mass,m,c,snap\n1,10,12,1,50\n1,11,13,1,67\n"
    catalog = read_catalog(members, columns={"halo_mass": "m", "central": "c"}, max={"snap": 50})
    assert catalog.halos.log_mhalo.tolist() == [12]
    hosts = "group,m,snap\nA,12,50\nA,13,67\n"
    catalog = read_catalog(MEMBERS, hosts, columns={"halo_mass": "m"}, max={"snap": 50})
    assert catalog.halos.log_mhalo.tolist() == [12]


def test_halo_mass_is_read_from_cut_row(read_catalog):
    text = "group,stellar_mass,m,p\n1,11,13,0.1\n1,10,,0.9\n"
    assert read_catalog(
        text, columns={"halo_mass": "m"}, min={"p": 0.5}
    ).halos.log_mhalo.tolist() == [13]


@pytest.mark.parametrize("member_id", ["01234", '"1,234"'])
def test_join_rejects_ids_that_differ_in_format(read_catalog, member_id):
    with pytest.raises(InputError, match="must match exactly"):
        read_catalog(f"group,stellar_mass\n7,10.5\n{member_id},10.5\n", "group,m\n7,13\n1234,13\n")


def test_column_lookup_prefers_exact_case(read_catalog, list_members):
    text = "group,M_r,m_r\n1,-21,17\n"
    assert list_members(read_catalog(text, columns={"magnitude": "M_r"})) == {1: [-21]}
    with pytest.raises(InputError, match="is ambiguous"):
        read_catalog(text, columns={"magnitude": "M_R"})


@pytest.mark.parametrize(
    ("hosts", "overrides", "message"),
    [
        (None, {"columns": {"group": "g"}}, r"has: id, group, stellar_mass, flag, z\..*\.group"),
        (None, {"columns": {"group": "g", "stellar_mass": "s"}}, "has: id, group, stellar_mass"),
        (HOSTS, {"columns": {"halo_mass": "x"}}, r"has: Group, M, .* has: id, .*\.halo_mass"),
        (HOSTS, {"min": {"x": 1}}, r"no column x\..*dataset\.min\.COLUMN"),
        (HOSTS, {"min": {"z": 0}}, r"dataset\.min\.hosts\.z"),
        (None, {"min": {"z": 5}}, r"runs from 0\.1 to 0\.9, so no row passes dataset\.min\.z=5"),
        (None, {"min": {"z": 0.4}, "max": {"z": 0.2}}, "No row of .* is left"),
        (None, {"columns": {"halo_mass": "stellar_mass"}}, "group A two halo masses"),
        (None, {"columns": {"central": "flag"}, "central_value": 0}, "A 2 centrals.*central_value"),
        (None, {"columns": {"central": "flag"}, "central_value": 2}, "such as 1, 0.*central_value"),
        (HOSTS + "A,13.5,1,11.4,3,0.1\n", {}, "lists host A more than once"),
        (HOSTS, {"columns": {"host": "bcg"}}, r"matches none.*dataset\.columns\.host"),
        (HOSTS.replace("B,", "b,"), {}, "has the ID b where the members have B"),
        (HOSTS, {"columns": {"central_id": "n", "galaxy": "id"}}, "names no member of its own"),
        ("group,c\nA,10.503\nB,10\n", {"columns": {"central_mass": "c"}}, "would count twice"),
        ("group,stellar_mass\nA,11.5\n", {}, r"dataset\.columns\.central_mass=stellar_mass"),
        ("group,m\nA,3e13\n", {"columns": {"halo_mass": "m"}}, r"units\.halo_mass=msun"),
        ("group,m\nA,9\n", {"columns": {"halo_mass": "m"}}, "at least the halo mass"),
        ("group,m\nA,-99\n", {"columns": {"halo_mass": "m"}}, "no usable halo mass"),
        ("group,l\nA,-19\n", {"columns": {"mass_limit": "l"}}, "no usable mass limit"),
        ("group,cz\nA,9000\n", {"columns": {"redshift": "cz"}}, "cannot be a redshift"),
    ],
)
def test_invalid_input_raises_input_error(read_catalog, hosts, overrides, message):
    with pytest.raises(InputError, match=message):
        read_catalog(MEMBERS, hosts, **overrides)


@pytest.mark.parametrize("mass", [3e10, 55])
def test_magnitude_column_rejects_masses(read_catalog, mass):
    with pytest.raises(InputError, match=r"magnitude.*dataset\.columns\.stellar_mass"):
        read_catalog(f"group,m\n1,{mass}\n", columns={"magnitude": "m"})


@pytest.mark.parametrize(
    ("hint", "masses", "hosts", "overrides", "expected"),
    [
        ("dataset.units.stellar_mass=msun", [1e11, 1e10], None, {}, [11, 10]),
        (
            "dataset.units.stellar_mass=log_msun",
            [11, 10],
            None,
            {"units": {"stellar_mass": "msun"}},
            [11, 10],
        ),
        ("dataset.sentinels=[88,-1]", [11, 10, 88], None, {"sentinels": [-1]}, [11, 10]),
        (
            "dataset.columns.central_mass=stellar_mass",
            [10],
            "group,stellar_mass\n1,11\n",
            {},
            [11, 10],
        ),
        (
            "dataset.columns.stellar_mass=members.stellar_mass",
            [10],
            "group,stellar_mass\n1,11\n",
            {},
            [10],
        ),
        ("dataset.h=0.7", [10], None, {"units": {"stellar_mass": "log_msun_h"}}, [10.1549]),
    ],
)
def test_error_hints_make_table_readable(
    read_with_hint, list_members, hint, masses, hosts, overrides, expected
):
    text = "group,stellar_mass\n" + "".join(f"1,{mass}\n" for mass in masses)
    assert list_members(read_with_hint(hint, text, hosts, **overrides)) == {1: expected}
