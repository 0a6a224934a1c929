"""Surveys, periodic boxes, tables of halos, and extra columns."""

import numpy as np
import pandas as pd
import pytest
from astropy import units as u
from astropy.cosmology import FlatLambdaCDM
from astropy.table import QTable
from numpy.testing import assert_allclose, assert_array_equal

from halo_rf.catalogs.catalog import (
    DEC,
    RA,
    RADIUS,
    REDSHIFT,
    VELOCITY,
    VELOCITY_COLUMNS,
    get_extra_columns,
    get_vectors,
)
from halo_rf.errors import InputError

NAN = np.nan
REQUIRE_SKY = {"sky": True}
SURVEY = """name,ra,dec,cz,stellar_mass,grp,c
a,99.9,10,9999,10.5,5,0.9
b,-20,-99,6000,10.1,5,0.8
c,150,-5,-120,9.2,-1,0.7
d,200,30,7000,0,8,0.6
e,210,31,7100,9.9,-1,0.5
"""
BOX = """group,stellar_mass,m,x,y,z,vx,vy,vz
9,10.2,14,1,2,3,100,0,0
9,11.5,14,49.9,2,3,300,0,0
9,10.0,14,50.1,2,3,,,
4,10.9,12.5,20,30,40,-50,0,0
6,9.5,,10,10,10,0,0,0
-1,9.1,,5,5,5,0,0,0
"""
BOX_OVERRIDES = {
    "columns": {"halo_mass": "m"} | {key: key for key in ("x", "y", "z", "vx", "vy", "vz")},
    "box_size": 50,
    "units": {"length": "mpc_h"},
    "h": 0.5,
    "definitions": {"halo_mass": "200c"},
}


def generate_survey(ra, dec, group_count):
    """Return circular groups of five within the `ra` and `dec` ranges, at z = 0.02 to 0.06."""
    rng = np.random.default_rng(1)
    low, high = (ra[0], dec[0], 0.02**3), (ra[1], dec[1], 0.06**3)
    ra, dec, redshift_cubed = rng.uniform(low, high, (group_count, 3)).repeat(5, axis=0).T
    east, north = rng.normal(0, 0.04, (2, len(ra)))
    positions = {"ra": np.abs(ra + east), "dec": dec + north, "redshift": np.cbrt(redshift_cubed)}
    return pd.DataFrame(positions | {"stellar_mass": rng.uniform(9, 11, len(ra))})


def test_survey_retains_all_rows_in_order(read_catalog):
    required = REQUIRE_SKY | {"columns": ("c",)}
    catalog = read_catalog(
        SURVEY, required=required, columns={"galaxy": "name"}, mass_limit=10, area_deg2=90
    )
    galaxies = catalog.galaxies
    assert_array_equal(
        [galaxies.ra, galaxies.dec], [[99.9, 340, 150, 200, 210], [10, NAN, -5, 30, 31]]
    )
    assert_allclose(galaxies.redshift * 299792.458, [9999, 6000, -120, 7000, 7100])
    assert galaxies.is_selected.tolist() == [True, False, False, False, True]
    assert [cut.removed for cut in catalog.cuts] == [1, 1, 1]
    assert (
        "".join(galaxies.galaxy_id),
        get_extra_columns(galaxies)["c"][4],
        galaxies.mass_limit[4],
    ) == ("abcde", 0.5, 10)
    assert (catalog.kind, catalog.area_deg2) == ("survey", 90)
    assert "halo_row" not in galaxies
    assert catalog.origin.source == "members.csv"


def test_survey_halo_rows_index_uncut_groups(read_catalog):
    hosts, columns = "grp,m\n5,12\n8,13\n", {"group": "grp", "halo_mass": "m"}
    catalog = read_catalog(SURVEY, hosts, REQUIRE_SKY, columns=columns)
    assert (catalog.kind, catalog.galaxies.halo_row.tolist()) == ("survey", [0, 0, -1, 1, -1])
    assert_array_equal(catalog.galaxies.log_mhalo, [12, 12, NAN, 13, NAN])
    catalog = read_catalog(SURVEY, hosts, REQUIRE_SKY, columns=columns, min_log_mhalo=12.5)
    assert catalog.galaxies.halo_row.tolist() == [-1, -1, -1, 0, -1]


def test_survey_with_halo_masses_requires_no_stellar_mass(read_catalog):
    columns, units = {"stellar_mass": None, "halo_mass": "m"}, {"halo_mass": "1e14 Msun"}
    galaxies = read_catalog(
        "ra,dec,redshift,m\n3,1,0.02,2\n4,1,0.03,\n",
        None,
        REQUIRE_SKY,
        columns=columns,
        units=units,
    ).galaxies
    assert_allclose(galaxies.log_mhalo[galaxies.is_selected], [np.log10(2e14)])


def test_sexagesimal_coordinates_convert_to_degrees(read_catalog, read_with_hint):
    text = "ra,dec,cz,stellar_mass\n12:30:00,-00:30:00,5000,10\n01 00 36,+10d15m00s,5000,9\n,,1,9\n"
    galaxies = read_catalog(text, required=REQUIRE_SKY).galaxies
    assert_allclose([galaxies.ra, galaxies.dec], [[187.5, 15.15, NAN], [-0.5, 10.25, NAN]])
    galaxies = read_with_hint(
        "dataset.units.ra=deg", text.replace("12:", "187:"), required=REQUIRE_SKY
    ).galaxies
    assert_allclose(galaxies.ra[:2], [187.5, 1.01])


def test_astropy_table_units_are_converted(read_catalog):
    columns = {"ra": [1] * u.hourangle, "dec": [0.5] * u.rad, "cz": [3e6] * u.m / u.s}
    galaxies = read_catalog(
        QTable(columns | {"stellar_mass": [1e10] * u.Msun}), required=REQUIRE_SKY
    ).galaxies
    actual = [galaxies.ra, galaxies.dec, galaxies.redshift, galaxies.log_mstar]
    assert_allclose(np.ravel(actual), [15, np.degrees(0.5), 3000 / 299792.458, 10])


def test_undeclared_radians_and_hours_are_rejected(read_with_hint):
    expected = generate_survey((130, 230), (0, 12), 600)
    radians = expected.assign(ra=np.radians(expected.ra), dec=np.radians(expected.dec))
    for hint, table in {
        "dataset.units.ra=rad dataset.units.dec=rad": radians,
        "dataset.units.ra=hourangle": expected.assign(ra=expected.ra / 15),
    }.items():
        galaxies = read_with_hint(hint, table, required=REQUIRE_SKY).galaxies
        assert_allclose([galaxies.ra, galaxies.dec], [expected.ra, expected.dec])
    assert_allclose(
        read_with_hint("dataset.units.ra=deg", radians, required=REQUIRE_SKY).galaxies.ra,
        radians.ra,
    )


@pytest.mark.parametrize(("ra", "dec"), [((1, 5), (-1, 1)), ((5, 20), (0, 9)), ((8, 11), (0, 40))])
def test_small_field_in_degrees_is_accepted(read_catalog, ra, dec):
    expected = generate_survey(ra, dec, 60)
    assert_array_equal(read_catalog(expected, required=REQUIRE_SKY).galaxies.ra, expected.ra)


@pytest.mark.parametrize(
    ("wrong_key", "correct_key", "value"), [("cz", "redshift", 0.02), ("redshift", "cz", 5995.85)]
)
def test_swapped_redshift_and_cz_are_rejected(read_with_hint, wrong_key, correct_key, value):
    hint = f"dataset.columns.{wrong_key}=null dataset.columns.{correct_key}=v"
    galaxies = read_with_hint(
        hint,
        f"ra,dec,v,stellar_mass\n50,5,{value},10\n",
        None,
        REQUIRE_SKY,
        columns={wrong_key: "v"},
    ).galaxies
    assert_allclose(galaxies.redshift, 0.02, rtol=1e-6)


def test_swapped_coordinates_are_rejected(read_catalog):
    with pytest.raises(InputError, match="not swapped"):
        read_catalog(SURVEY, required=REQUIRE_SKY, columns={"ra": "dec", "dec": "ra"})


def test_extra_columns_are_read_from_either_file(read_catalog):
    required = {"columns": ("C", "t"), "halo_columns": ("t", "grp")}
    catalog = read_catalog(SURVEY, "grp,t\n8,1.5\n5,2.5\n", required, columns={"group": "grp"})
    extra_columns = get_extra_columns(catalog.galaxies)
    assert_array_equal([extra_columns["C"], extra_columns["t"]], [[0.9, 0.8], [2.5, 2.5]])
    assert_array_equal(get_extra_columns(catalog.halos)["t"], [2.5, 1.5])
    with pytest.raises(InputError, match=r"group 5 two values \(0\.8 and 0\.9\)"):
        read_catalog(SURVEY, required={"halo_columns": ("c",)}, columns={"group": "grp"})


def test_all_columns_reads_every_numeric_column(read_catalog):
    catalog = read_catalog(SURVEY, required={"all_columns": True}, columns={"group": "grp"})
    assert list(get_extra_columns(catalog.galaxies)) == [
        "ra",
        "dec",
        "cz",
        "stellar_mass",
        "grp",
        "c",
        "redshift",
    ]
    assert "c" not in get_extra_columns(catalog.halos)


@pytest.mark.parametrize("required", [{}, {"all_columns": True}, {"columns": (RADIUS, VELOCITY)}])
def test_groups_use_columns_with_default_names(read_catalog, required):
    text = "group,stellar_mass,RA,Dec,CZ\n1,11,-20,5,6000\n1,10,340.1,5,6600\n"
    actual = read_catalog(text, required=required)
    expected = read_catalog(text, required=required, columns={"ra": "ra", "dec": "dec", "cz": "cz"})
    pd.testing.assert_frame_equal(actual.galaxies, expected.galaxies)
    assert_allclose(actual.halos.redshift, 6300 / 299792.458)
    assert read_catalog(text, required=required, redshift=0.1).halos.redshift.tolist() == [0.1]


def test_all_columns_omits_blank_and_unpaired_coordinates(read_catalog):
    catalog = read_catalog(
        "group,stellar_mass,RA,redshift\n1,11,20,\n", required={"all_columns": True}
    )
    assert list(get_extra_columns(catalog.galaxies)) == ["group", "stellar_mass"]
    assert catalog.halos.redshift.isna().all()


def test_geometry_reads_coordinates_or_offsets(read_catalog):
    required = {"columns": (RADIUS, VELOCITY)}
    columns = {"group": "grp", "ra": "ra", "dec": "dec", "cz": "cz"}
    galaxies = read_catalog(SURVEY, required=required, columns=columns).galaxies
    assert get_extra_columns(galaxies).keys() == {RA, DEC, REDSHIFT}
    columns = {"radius": "r", "velocity": "v", "central_mass": "bcg"}
    text, hosts = (
        "group,stellar_mass,r,v\n1,10,0.2,-99\n1,9,0.3,250\n1,9.5,0.1,-300\n",
        "group,bcg\n1,11\n",
    )
    catalog = read_catalog(text, hosts, required, columns=columns, units={"length": "Mpc"})
    offsets = get_extra_columns(catalog.galaxies)
    assert_allclose([offsets[RADIUS], offsets[VELOCITY]], [[200, 300, 100, 0], [-99, 250, -300, 0]])


def test_box_has_physical_positions_and_radii(read_catalog):
    box = read_catalog(BOX, **BOX_OVERRIDES, redshift=1)
    assert (box.extent.size_kpc, box.info.resolved_above) == (50_000, 9.1)
    assert (box.halos.id.tolist(), box.halos.central_row.tolist()) == ([4, 9], [3, 1])
    assert box.galaxies.host_id.tolist() == [9, 9, 9, 4, 6, -1]
    assert_allclose(box.galaxies.x_kpc[:3], [1000, 49_900, 100])
    cosmology = FlatLambdaCDM(50, 0.3089)
    density = cosmology.critical_density(1).to_value("Msun/kpc3")
    assert_allclose(
        4 / 3 * np.pi * box.halos.radius_kpc**3 * 200 * density, 10 ** np.array([12.5, 14]), 1e-4
    )
    assert_allclose(box.extent.hubble_kms_kpc, cosmology.H(1).to_value("km/(s kpc)"))


@pytest.mark.parametrize("redshift", [None, 0.5, 3])
def test_box_size_mpc_is_comoving(read_catalog, redshift):
    box = read_catalog(BOX, **BOX_OVERRIDES, redshift=redshift)
    assert box.info.size_mpc == pytest.approx(100)
    assert box.extent.size_kpc == pytest.approx(100_000 / (1 + (redshift or 0)))


def test_box_drops_or_draws_missing_velocities(read_with_hint):
    overrides = BOX_OVERRIDES | {"required": {"velocities": True}}
    box = read_with_hint("dataset.blank_velocities=drop", BOX, **overrides)
    assert box.galaxies.vx_kms.tolist() == [100, 300, -50, 0, 0]
    text = BOX + "".join(f"9,{9 + i / 1000},14,1,2,3,,,\n" for i in range(500))
    box = read_with_hint("dataset.blank_velocities=draw", text, **overrides)
    drawn_velocities = get_vectors(box.galaxies, VELOCITY_COLUMNS)[6:]
    dispersion = np.sqrt(4.3e-6 * 1e14 / 2 / box.halos.radius_kpc[1])
    assert_allclose(drawn_velocities.mean(axis=0), [200, 0, 0], atol=60)
    assert_allclose(drawn_velocities.std(axis=0), dispersion, rtol=0.1)
    assert box.origin.source.endswith("501 velocities drawn")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"box_size": 50_000}, "do not fill a periodic box"),
        ({"box_size": 20}, "do not fill a periodic box"),
        ({"box_size": None}, "needs both dataset.box_size"),
        ({"units": {}}, "Set dataset.units.length"),
        ({"definitions": {}}, "dataset.definitions.halo_mass"),
    ],
)
def test_box_rejects_incomplete_settings(read_catalog, overrides, message):
    with pytest.raises(InputError, match=message):
        read_catalog(BOX, **BOX_OVERRIDES | overrides)


def test_halo_table_applies_cuts_and_drops_duplicates(read_catalog, read_with_hint):
    text = "name,log(M*),spin,n\na,-2.5,0,99\nb,0,-99,5\nc,1,0.2,1\n"
    overrides = {
        "kind": "halos",
        "required": {"halo_columns": ("log(M*)", "spin")},
        "min": {"n": 5},
    }
    halos = read_catalog(text, **overrides).halos
    assert halos.id.tolist() == [0, 1]
    extra_columns = get_extra_columns(halos)
    assert_array_equal([extra_columns["log(M*)"], extra_columns["spin"]], [[-2.5, 0], [0, NAN]])
    duplicated_text = text + "a,-2.5,0,99\n"
    assert read_with_hint(
        "dataset.repeats=drop", duplicated_text, columns={"id": "name"}, **overrides
    ).halos.id.tolist() == ["a", "b"]


def test_dataframe_index_is_read_as_column(read_catalog, list_members):
    frame = pd.DataFrame({"group": ["a", 7, "a"], "stellar_mass": pd.array([10, 9, None], "Int64")})
    assert list_members(read_catalog(frame.set_index("group"))) == {"a": [10], "7": [9]}
