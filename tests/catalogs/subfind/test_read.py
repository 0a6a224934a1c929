"""Reading valid catalogues: units, layouts, columns and joined boxes."""

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.constants import G
from hypothesis import given
from hypothesis import strategies as st
from illustris_python import groupcat
from numpy.testing import assert_allclose, assert_array_equal

import halo_rf
from halo_rf.catalogs.catalog import (
    POSITION_COLUMNS,
    VELOCITY_COLUMNS,
    RequiredData,
    get_extra_columns,
    get_vectors,
)
from halo_rf.catalogs.subfind import chunks
from halo_rf.catalogs.subfind.read import read_subfind
from tests.subfind_files import (
    BOX_SIZE,
    LAYOUTS,
    OMEGA_M,
    H,
    assert_boxes_equal,
    build_dataset,
    generate_fields,
    get_chunk_path,
    write_catalog,
    write_public_run,
)

VELOCITIES_AND_HOSTS = RequiredData(velocities=True, fof_hosts=True)


def read_box(path, name="tng100", requirements=VELOCITIES_AND_HOSTS, **overrides):
    return read_subfind(build_dataset(name, path=path, cache=False, **overrides), requirements)


def convert_to_msun(mass):
    return mass.astype(float) * 1e10 / H


def compute_galaxy_mask(fields, min_log_mstar=6):
    is_resolved = convert_to_msun(fields["SubhaloMassType"][:, 4]) > 10**min_log_mstar
    return is_resolved & fields["SubhaloFlag"]


@given(
    seed=st.integers(0, 1000),
    chunk_count=st.integers(1, 7),
    redshift=st.sampled_from([0, 0.5, 3]),
    min_log_mstar=st.floats(5, 10.8),
    factor=st.floats(0.5, 2),
)
def test_read_converts_to_physical_units(
    tmp_path_factory, seed, chunk_count, redshift, min_log_mstar, factor
):
    fields = generate_fields(30, 200, seed=seed)
    path = tmp_path_factory.mktemp("box")
    write_catalog(path, fields, chunk_count=chunk_count, redshift=redshift)
    box = read_box(path, min_log_mstar=min_log_mstar, mstar_factor=factor)
    galaxies, halos, unit_kpc = box.galaxies, box.halos, 1 / H / (1 + redshift)
    mask = compute_galaxy_mask(fields, min_log_mstar)
    halo_ids = [
        group_id
        for group_id, central_id in enumerate(fields["GroupFirstSub"])
        if central_id >= 0 and mask[central_id] and fields["Group_M_Mean200"][group_id] > 0
    ]
    stellar_mass = convert_to_msun(fields["SubhaloMassType"][mask, 4])
    assert_allclose(10 ** galaxies["log_mstar"], factor * stellar_mass)
    assert_allclose(get_vectors(galaxies, POSITION_COLUMNS) / unit_kpc, fields["SubhaloPos"][mask])
    assert_allclose(get_vectors(galaxies, VELOCITY_COLUMNS), fields["SubhaloVel"][mask])
    assert galaxies["host_id"].tolist() == fields["SubhaloGrNr"][mask].tolist()
    assert halos["id"].tolist() == halo_ids
    assert_allclose(10 ** halos["log_mhalo"], convert_to_msun(fields["Group_M_Mean200"][halo_ids]))
    assert_allclose(halos["radius_kpc"] / unit_kpc, fields["Group_R_Mean200"][halo_ids])
    assert_allclose(get_vectors(halos, POSITION_COLUMNS) / unit_kpc, fields["GroupPos"][halo_ids])
    assert_allclose(np.flatnonzero(mask)[halos["central_row"]], fields["GroupFirstSub"][halo_ids])
    assert_allclose(box.extent.size_kpc, BOX_SIZE * unit_kpc)
    e_squared = OMEGA_M * (1 + redshift) ** 3 + 1 - OMEGA_M
    assert_allclose(box.extent.hubble_kms_kpc, 0.1 * H * np.sqrt(e_squared))
    assert_allclose(box.info.resolved_above, min_log_mstar + np.log10(factor))
    assert box.origin.redshift == redshift
    for objects, total_count, remaining_count in [
        ("halos", 30, len(halo_ids)),
        ("galaxies", 200, mask.sum()),
    ]:
        cuts = [cut for cut in box.cuts if cut.objects == objects]
        assert total_count - sum(cut.removed for cut in cuts) == cuts[-1].left == remaining_count


@pytest.mark.parametrize("redshift", [0, 1, 3])
def test_size_mpc_is_comoving(directory, fields, redshift):
    box = read_box(write_catalog(directory, fields, redshift=redshift), simulation=None)
    assert box.info.size_mpc == pytest.approx(BOX_SIZE / H / 1000)
    assert box.extent.size_kpc == pytest.approx(1000 * box.info.size_mpc / (1 + redshift))
    assert box.origin.source == "a Subfind box of 111 Mpc (snapshot 99)"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count_name", ["subgroups", "subhalos"])
def test_read_accepts_all_layouts_and_paths(directory, fields, layout, count_name):
    expected = read_box(write_catalog(directory.with_name("reference"), fields))
    write_catalog(directory, fields, layout=layout, count_name=count_name, snapshot=135)
    chunk_path = get_chunk_path(directory, 2, layout, 135)
    for path in {directory.parent, directory, chunk_path.parent, chunk_path}:
        assert_boxes_equal(read_box(path, snapshot=135), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("thread_count", ["", "4,2"])
def test_read_uses_unmodified_illustris_python_without_pool(
    directory, fields, layout, thread_count, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
    monkeypatch.setattr(chunks, "concatenate_field", lambda *_: pytest.fail("used the fallback"))
    box = read_box(write_catalog(directory, fields, layout=layout))
    assert len(box.galaxies) == compute_galaxy_mask(fields).sum()
    assert groupcat.gcPath("a", 99) == "a/groups_099/fof_subhalo_tab_099.0.hdf5"


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("locking", [None, True, False, "best-effort"])
def test_read_accepts_open_chunk_and_leaves_it_open(directory, fields, mode, locking):
    expected = read_box(write_catalog(directory, fields))
    with h5py.File(get_chunk_path(directory, 2), mode, locking=locking) as file:
        positions = file["Subhalo/SubhaloPos"]
        assert_boxes_equal(read_box(directory), expected)
        assert_array_equal(positions[()], fields["SubhaloPos"][500:1000])


def test_read_closes_all_files(directory, fields):
    initial_count = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    read_box(write_catalog(directory, fields))
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) <= initial_count


def test_read_accepts_header_only_chunk(directory, fields):
    expected = read_box(write_catalog(directory, fields))
    with h5py.File(get_chunk_path(directory, 0), "a") as file:
        del file["Group"], file["Subhalo"]
    assert_boxes_equal(read_box(directory), expected)


def test_camels_requires_no_snapshot_or_flags(directory, fields):
    del fields["SubhaloFlag"]
    write_catalog(directory, fields, layout="camels", snapshot=90)
    expected = (convert_to_msun(fields["SubhaloMassType"][:, 4]) > 1e7).sum()
    assert len(read_box(directory, "camels").galaxies) == expected
    renamed_path = (directory / "groups_090.hdf5").rename(directory / "LH_7.h5")
    assert len(read_box(renamed_path, "camels").galaxies) == expected


def test_snapshot_selects_catalog(directory, fields):
    write_catalog(directory, fields)
    write_catalog(directory, fields, snapshot=50, redshift=1)
    assert [read_box(directory, snapshot=number).origin.redshift for number in (50, 99)] == [1, 0]


@pytest.mark.parametrize("dtype", [np.uint32, np.int64, np.uint64])
def test_read_drops_empty_groups_for_any_dtype(directory, fields, dtype):
    expected = read_box(write_catalog(directory, fields))
    fields["GroupFirstSub"] = fields["GroupFirstSub"].astype(dtype)
    actual = read_box(write_catalog(directory, fields))
    assert_boxes_equal(actual, expected)
    assert next(cut for cut in actual.cuts if cut.reason == "no subhalo").removed > 0


def test_read_wraps_positions_into_box(directory, fields):
    fields["SubhaloPos"][0] = fields["GroupPos"][0] = [BOX_SIZE, -1e-30, BOX_SIZE + 1]
    box = read_box(write_catalog(directory, fields))
    for frame in (box.galaxies, box.halos):
        assert_allclose(get_vectors(frame, POSITION_COLUMNS)[0], [0, 0, 1 / H], atol=1e-9)


@pytest.mark.parametrize(
    ("definition", "suffix"), [("200c", "Crit200"), ("500c", "Crit500"), ("vir", "TopHat200")]
)
def test_halo_mass_selects_mass_and_radius_fields(directory, fields, definition, suffix):
    write_catalog(directory, fields)
    box = read_box(directory, requirements=RequiredData(halo_mass=definition))
    halos, halo_ids = box.halos, box.halos["id"]
    assert box.origin.definitions.halo_mass == definition
    expected_mass = convert_to_msun(fields[f"Group_M_{suffix}"][halo_ids])
    assert_allclose(10 ** halos["log_mhalo"], expected_mass)
    assert_allclose(halos["radius_kpc"] * H, fields[f"Group_R_{suffix}"][halo_ids])


def test_read_applies_aperture_and_keep_flagged(directory, fields):
    box = read_box(write_catalog(directory, fields), stellar_aperture="2rhalf", keep_flagged=True)
    mass = convert_to_msun(fields["SubhaloMassInRadType"][:, 4])
    assert_allclose(10 ** box.galaxies["log_mstar"], mass[mass > 1e6])
    assert box.origin.definitions.stellar_mass == "2rhalf"


def test_read_omits_unrequested_and_absent_columns(directory, fields):
    galaxies = read_box(write_catalog(directory, fields), requirements=RequiredData()).galaxies
    assert list(galaxies.columns) == ["log_mstar", *POSITION_COLUMNS]
    del fields["SubhaloVel"]
    galaxies = read_box(write_catalog(directory, fields)).galaxies
    assert list(galaxies.columns) == ["log_mstar", *POSITION_COLUMNS, "host_id"]


def test_host_id_requires_no_extra_field(directory, fields):
    expected = fields.pop("SubhaloGrNr")[compute_galaxy_mask(fields)]
    assert_array_equal(read_box(write_catalog(directory, fields)).galaxies["host_id"], expected)


def test_host_id_is_negative_for_omitted_groups(directory, fields):
    fields["GroupNsubs"] = np.bincount(fields["SubhaloGrNr"], minlength=120)
    subset = {name: array[1:40:2] if "Group" in name else array for name, array in fields.items()}
    original_ids = fields["SubhaloGrNr"][compute_galaxy_mask(fields)]
    expected = np.where((original_ids % 2 == 1) & (original_ids < 40), original_ids // 2, -1)
    assert_array_equal(read_box(write_catalog(directory, subset)).galaxies["host_id"], expected)


def test_host_id_matches_excerpt(excerpt_path):
    requirements = RequiredData(fof_hosts=True, columns=["SubhaloGrNr"])
    galaxies = read_box(excerpt_path, requirements=requirements).galaxies
    assert_array_equal(galaxies["host_id"], get_extra_columns(galaxies)["SubhaloGrNr"])


def test_galaxy_columns_match_fields(directory, fields):
    fields["SubhaloHalfmassRadType"] = fields["SubhaloMassType"] * 3
    fields["SubhaloStellarPhotometrics"][0] = 1e37
    mask, sfr = compute_galaxy_mask(fields), fields["SubhaloSFR"]
    magnitudes = fields["SubhaloStellarPhotometrics"].astype(float)
    magnitudes[0] = np.nan
    expected = {
        "sfr": sfr,
        "log_sfr": np.log10(np.where(sfr > 0, sfr, np.nan).astype(float)),
        "log_mgas": np.log10(convert_to_msun(fields["SubhaloMassType"][:, 0])),
        "half_mass_radius_kpc": fields["SubhaloHalfmassRadType"][:, 4].astype(float) / H / 2,
        "vmax_kms": fields["SubhaloVmax"],
        "mag_K": magnitudes[:, 3],
        "g_r": magnitudes[:, 4] - magnitudes[:, 5],
        "SubhaloSFR": sfr,
        "SubhaloPos[2]": fields["SubhaloPos"][:, 2],
    }
    write_catalog(directory, fields, redshift=1)
    box = read_box(directory, requirements=RequiredData(columns=[*expected]))
    actual = get_extra_columns(box.galaxies)
    assert list(actual) == list(expected)
    for name, values in expected.items():
        assert_allclose(actual[name], values[mask], err_msg=name)


@pytest.mark.parametrize("concentration", [4, 10, np.nan])
def test_concentration_matches_nfw_vmax(directory, fields, concentration):
    x = np.geomspace(0.1, concentration, 5000)  # radius over scale radius, out to R200c
    rotation_curve = np.sqrt((np.log1p(x) - x / (1 + x)) / x)
    ratio = np.nan_to_num(rotation_curve.max() / rotation_curve[-1], nan=0.9)
    group_ids = np.flatnonzero((fields["GroupFirstSub"] >= 0) & (fields["Group_M_Crit200"] > 0))
    r200 = fields["Group_R_Crit200"][group_ids] / H / 2 * units.kpc
    v200 = np.sqrt(G * convert_to_msun(fields["Group_M_Crit200"][group_ids]) * units.Msun / r200)
    fields["SubhaloVmax"][fields["GroupFirstSub"][group_ids]] = ratio * v200.to_value("km/s")
    write_catalog(directory, fields, redshift=1)
    box = read_box(directory, requirements=RequiredData(halo_columns=["concentration"]))
    assert_allclose(get_extra_columns(box.halos)["concentration"], concentration, rtol=1e-3)


def test_halo_columns_match_fields(directory, fields):
    fields["GroupBHMass"] = np.arange(120, dtype=np.float32)
    column_names = ["log_mgas", "log_mbh", "radius_kpc", "GroupMassType[0]", "SubhaloSFR"]
    write_catalog(directory, fields, redshift=1)
    halos = read_box(directory, requirements=RequiredData(halo_columns=column_names)).halos
    halo_ids = halos["id"].to_numpy()
    expected = [
        np.log10(convert_to_msun(fields["GroupMassType"][halo_ids, 0])),
        np.log10(convert_to_msun(np.where(halo_ids > 0, halo_ids, np.nan))),
        halos["radius_kpc"],
        fields["GroupMassType"][halo_ids, 0],
        fields["SubhaloSFR"][fields["GroupFirstSub"][halo_ids]],
    ]
    actual = get_extra_columns(halos)
    assert_allclose([actual[name] for name in column_names], expected, rtol=1e-5)


def test_band_replaces_mass_with_magnitude(directory, fields):
    fields["SubhaloStellarPhotometrics"][0] = 1e37
    box = read_box(write_catalog(directory, fields), band="r", mstar_factor=1.4)
    mask = compute_galaxy_mask(fields)
    mask[0] = False
    magnitude = fields["SubhaloStellarPhotometrics"][mask, 5].astype(float)
    actual = box.origin.to_user_units(box.galaxies["log_mstar"].to_numpy())
    assert_allclose(actual, magnitude - 2.5 * np.log10(1.4))
    assert box.origin.definitions.stellar_mass == "r"
    assert box.origin.definitions.magnitudes == "ab"
    assert read_box(directory, band="K").origin.definitions.magnitudes == "vega"
    assert 0 not in box.halos["id"].tolist()


def assert_complete_above_limit(path, band):
    deep_box, shallow_box = (read_box(path, band=band, min_log_mstar=limit) for limit in (5, 7.5))

    def compute_completeness(limit):
        shallow_count = (shallow_box.galaxies["log_mstar"] > limit).sum()
        return shallow_count / (deep_box.galaxies["log_mstar"] > limit).sum()

    assert compute_completeness(shallow_box.info.resolved_above) >= 0.999
    assert compute_completeness(shallow_box.info.resolved_above - 0.5) < 0.999  # the limit is tight


def test_magnitude_limit_is_complete(directory):
    assert_complete_above_limit(write_catalog(directory, generate_fields()), "K")


@pytest.mark.slow
def test_magnitude_limit_is_complete_for_young_dwarfs_in_excerpt(excerpt_path):
    assert_complete_above_limit(excerpt_path, "U")


def test_joined_boxes_have_separate_cuts(tmp_path):
    for simulation in ("TNG100-1", "TNG300-1"):
        write_public_run(tmp_path, simulation)
    dataset = build_dataset("tng", root=tmp_path, boxes={"tng300": {"min_log_mhalo": 13}})
    catalog = read_subfind(dataset, VELOCITIES_AND_HOSTS)
    cuts = [
        (info.name, info.min_log_mstar, info.min_log_mhalo, info.mstar_factor)
        for info in catalog.origin.boxes
    ]
    assert cuts == [("tng100", 6, 12.3, 1), ("tng300", 7, 13, 1.4)]
    for box in catalog.split_boxes():
        expected = read_subfind(build_dataset(box.info.name, root=tmp_path), VELOCITIES_AND_HOSTS)
        assert_boxes_equal(box, expected)


def test_read_does_not_modify_read_only_directory(directory, fields, monkeypatch):
    paths = sorted(write_catalog(directory, fields).rglob("*"))
    for path in [directory, *paths]:
        path.chmod(0o555)
    monkeypatch.setenv("HOME", str(directory.parent))
    assert len(read_subfind(build_dataset(path="~/output"), RequiredData()).halos)
    assert sorted(directory.rglob("*")) == paths


def test_excerpt_matches_expected_sample(excerpt_path):
    expected = pd.read_csv(excerpt_path.with_name("expected_sample.csv"))
    actual = halo_rf.select_sample(read_box(excerpt_path)).to_frame()
    assert_allclose(actual[expected.columns], expected, atol=1e-6, rtol=0)
