"""Published catalogues, read without preprocessing and compared with their documented counts."""

import numpy as np
import pandas as pd
import pytest

from halo_rf.catalogs.catalog import VELOCITY_COLUMNS, get_vectors


def count_rich_groups(catalog):
    return np.sum(np.bincount(catalog.galaxies.halo_row) >= 7)


@pytest.mark.parametrize("hosts", ["xray_group_catalog_tbl.csv", "xgroups.tbl"])
@pytest.mark.parametrize(
    "central", [{"central": "mmggs"}, {"central_id": "id_mmggs", "galaxy": "gal_id"}]
)
def test_cosmos_matches_published_counts(read_catalog, real_data, hosts, central):
    directory = real_data / "cosmos-xray-groups"
    catalog = read_catalog(
        directory / "xray_group_members_cleaned.csv",
        directory / hosts,
        columns={"group": "group_id", "stellar_mass": "sm", "halo_mass": "m200c", **central},
        min={"p_mem": 0.501},  # the counts are for p_mem > 0.5, which has two decimals
    )
    assert catalog.halos.id.dtype == np.int64
    assert (
        len(catalog.halos.id),
        count_rich_groups(catalog),
        catalog.galaxies.is_central.sum(),
    ) == (129, 117, 129 - 3)
    assert np.all((catalog.halos.log_mhalo > 12) & (catalog.halos.log_mhalo < 15))


def test_sage_matches_published_counts(read_catalog, real_data):
    catalog = read_catalog(
        real_data / "sage-mini-millennium" / "galaxies.csv",
        columns={
            "group": "CentralGalaxyIndex",
            "stellar_mass": "StellarMass",
            "halo_mass": "CentralMvir",
            "central": "Type",
        },
        central_value=0,
        units={"stellar_mass": "1e10_msun_h", "halo_mass": "1e10_msun_h"},
        h=0.73,
    )
    assert (len(catalog.halos.id), count_rich_groups(catalog)) == (31739, 167)
    assert [cut.removed for cut in catalog.cuts] == [4729]  # the zero stellar masses
    assert np.isnan(catalog.halos.log_mhalo).sum() == 311


def test_tng100_box_matches_published_counts(read_catalog, real_data):
    columns = {"group": "halo_id", "stellar_mass": "log_mstar", "halo_mass": "log_m200c"}
    box = read_catalog(
        real_data / "TNG100-1-box" / "galaxies.csv.gz",
        required={"velocities": True},
        columns=columns | {key: key for key in ("x", "y", "z", "vx", "vy", "vz")},
        box_size=75000,
        units={"length": "kpc_h"},
        h=0.6774,
        definitions={"halo_mass": "200c"},
        blank_velocities="draw",
    )
    assert (len(box.galaxies), len(box.halos)) == (28528, 1462)
    assert np.isfinite(get_vectors(box.galaxies, VELOCITY_COLUMNS)).all()
    assert box.info.size_mpc == pytest.approx(110.7, abs=0.05)


@pytest.mark.parametrize("name", ["tng100", "eco-mock-1", "sage"])
def test_survey_groups_match_true_halos(read_catalog, real_data, name):
    columns = {"group": "true_halo", "stellar_mass": "log_mstar", "halo_mass": "true_log_mhalo"}
    path = real_data / "sky" / f"{name}.csv.gz"
    galaxies = read_catalog(path, required={"sky": True}, columns=columns).galaxies
    assert galaxies.is_selected.all()
    assert np.array_equal(galaxies.halo_row, pd.factorize(pd.read_csv(path).true_halo)[0])


def test_cosmos_photometric_redshifts_pass_validation(read_catalog, real_data):
    columns = {"group": "group_id", "stellar_mass": "sm", "redshift": "zphot"}
    members = real_data / "cosmos-xray-groups" / "xray_group_members_cleaned.csv"
    assert (
        read_catalog(members, required={"sky": True}, columns=columns).galaxies.halo_row.max() + 1
        == 129
    )
