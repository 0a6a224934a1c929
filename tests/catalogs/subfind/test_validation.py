"""Errors for invalid settings, and for incomplete or corrupt catalogues."""

import shutil

import h5py
import numpy as np
import pytest

import halo_rf
from halo_rf.catalogs.catalog import RequiredData
from halo_rf.catalogs.subfind.read import read_subfind
from halo_rf.errors import InputError
from tests.subfind_files import (
    build_dataset,
    generate_fields,
    get_chunk_path,
    write_catalog,
    write_public_run,
)


def assert_input_error(pattern, name="tng100", **overrides):
    requirements = RequiredData(velocities=True, fof_hosts=True)
    with pytest.raises(InputError, match=pattern):
        read_subfind(build_dataset(name, **overrides), requirements)


@pytest.mark.parametrize("name", ["tng", "tng100", "tng300", "tng50", "illustris", "camels"])
def test_read_requires_root_or_path(name):
    assert_input_error(r"requires a catalogue: set dataset\.(root|path)=", name)


def test_load_catalog_names_keywords_in_errors():
    with pytest.raises(InputError, match=r"set root=DIR, .* or set boxes\['tng100'\]\['path'\]"):
        halo_rf.load_catalog("tng")


@pytest.mark.parametrize(
    ("name", "overrides", "pattern"),
    [
        ("tng100", {"mstar_factor": 0}, r"dataset\.mstar_factor=0"),
        ("tng100", {"min_log_mstar": 1e6}, r"dataset\.min_log_mstar"),
        ("tng100", {"band": "R"}, r"dataset\.band=R"),
        ("tng100", {"simulation": "../x"}, r"dataset\.simulation"),
        ("tng", {"boxes": {"tng300": {"snapshot": -1}}}, r"dataset\.boxes\.tng300\.snapshot"),
    ],
)
def test_settings_reject_out_of_range_values(name, overrides, pattern):
    assert_input_error(pattern, name, **overrides)


def test_read_rejects_path_without_catalog(tmp_path):
    assert_input_error(r"does not exist. Check dataset\.path", path=tmp_path / "typo")
    assert_input_error(r"TNG100-1/output does not exist.*fetch it first", "tng", root=tmp_path)
    assert_input_error("contains no Subfind catalogue", path=tmp_path)
    (tmp_path / "groups.csv").write_text("id,mass\n")
    assert_input_error("not HDF5", path=tmp_path / "groups.csv")
    h5py.File(tmp_path / "snap_099.hdf5", "w").close()
    assert_input_error("not a Subfind group catalogue", path=tmp_path / "snap_099.hdf5")


def test_read_rejects_absent_or_ambiguous_snapshot(directory, fields):
    for snapshot in (33, 50):
        write_catalog(directory, fields, snapshot=snapshot)
    assert_input_error(r"no snapshot 99. Set dataset\.snapshot to one of: 33, 50", path=directory)
    assert_input_error("several snapshots", "camels", path=directory)
    assert_input_error(r"Set dataset\.snapshot=50", path=get_chunk_path(directory, 1, snapshot=50))
    write_catalog(directory, fields, snapshot=50, layout="illustris")
    assert_input_error("snapshot 50 more than once", path=directory, snapshot=50)


def test_read_rejects_boxes_at_different_redshifts(tmp_path, fields):
    write_catalog(tmp_path / "TNG100-1/output", fields, snapshot=50, redshift=1)
    write_public_run(tmp_path, "TNG300-1")
    pattern = r"z = 1 and .*dataset\.boxes\.tng300\.snapshot"
    assert_input_error(pattern, "tng", root=tmp_path, boxes={"tng100": {"snapshot": 50}})


@pytest.mark.parametrize("chunk", [0, 2, 3])
def test_read_rejects_missing_chunk(directory, fields, chunk):
    get_chunk_path(write_catalog(directory, fields), chunk).unlink()
    assert_input_error(f"3 of the catalogue's 4 chunks.*chunk {chunk} is missing", path=directory)


def test_read_rejects_dangling_symlink(directory, fields):
    path = get_chunk_path(write_catalog(directory, fields), 2)
    path.unlink()
    path.symlink_to("missing")
    assert_input_error(r"099\.2\.hdf5 cannot be read", path=directory)


@pytest.mark.parametrize("chunk", [0, 2])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.99])
def test_read_rejects_truncated_chunk(directory, fields, chunk, fraction):
    path = get_chunk_path(write_catalog(directory, fields), chunk)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert_input_error(rf"099\.{chunk}\.hdf5 is truncated", path=directory)


@pytest.mark.parametrize("field", ["SubhaloPos", "SubhaloMassType"])
def test_read_names_chunk_with_corrupt_data(directory, fields, field):
    path = get_chunk_path(write_catalog(directory, fields), 2)
    with h5py.File(path, "a") as file:
        values = file["Subhalo"].pop(field)[()]
        hdf5_dataset = file["Subhalo"].create_dataset(field, data=values, compression="gzip")
        offset = hdf5_dataset.id.get_chunk_info(0).byte_offset
    with path.open("r+b") as stream:
        stream.seek(offset)
        stream.write(bytes(20))
    assert_input_error(r"099\.2\.hdf5 is truncated, corrupt", path=directory)


def test_read_rejects_absent_or_short_field_in_one_chunk(directory, fields):
    path = get_chunk_path(write_catalog(directory, fields), 2)
    with h5py.File(path, "a") as file:
        values = file["Subhalo"].pop("SubhaloFlag")[()]
    assert_input_error(r"099\.2\.hdf5 has no SubhaloFlag, unlike other chunks", path=directory)
    with h5py.File(path, "a") as file:
        file["Subhalo/SubhaloFlag"] = values[:-1]
    assert_input_error(r"099\.2\.hdf5 has SubhaloFlag of shape \(499,\)", path=directory)


def test_read_rejects_inconsistent_field_width(directory, fields):
    with h5py.File(get_chunk_path(write_catalog(directory, fields), 2), "a") as file:
        file["Group/GroupMassType"] = file["Group"].pop("GroupMassType")[:, :1]
    with pytest.raises(InputError, match=r"099\.2\.hdf5 has another width of GroupMassType"):
        read_subfind(build_dataset(path=directory), RequiredData(halo_columns=["log_mgas"]))


def test_read_rejects_fewer_rows_than_header_total(directory, fields):
    write_catalog(directory, fields, Nsubgroups_Total=1600)
    assert_input_error("1,500 Subhalo rows, but their header declares 1,600", path=directory)


def test_read_rejects_huge_chunk_count(directory, fields):
    write_catalog(directory, fields, NumFiles=2 * 10**9)
    assert_input_error("4 of the catalogue's 2000000000 chunks", path=directory)


def test_read_rejects_extra_chunks(directory, fields):
    for chunk_count in (6, 4):
        write_catalog(directory, fields, chunk_count=chunk_count)
    assert_input_error("also contains chunk 4, 5", path=directory)


@pytest.mark.parametrize("header", [{"redshift": 0.01}, {"BoxSize": 205e3}, {"Ngroups_Total": 7}])
def test_read_rejects_chunk_of_other_catalog(directory, fields, header):
    other_path = get_chunk_path(write_catalog(directory.with_name("other"), fields, **header), 2)
    shutil.copy(other_path, get_chunk_path(write_catalog(directory, fields), 2))
    assert_input_error(r"099\.2\.hdf5 has .* different snapshots or simulations", path=directory)


@pytest.mark.parametrize("is_swapped", [True, False])
def test_read_rejects_swapped_or_duplicated_chunks(directory, fields, is_swapped):
    write_catalog(directory, fields)
    first_path, second_path = get_chunk_path(directory, 1), get_chunk_path(directory, 2)
    first_content = first_path.read_bytes()
    if is_swapped:
        first_path.write_bytes(second_path.read_bytes())
    second_path.write_bytes(first_content)
    assert_input_error("out of order", path=directory)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("SubhaloMassType", np.nan),
        ("SubhaloMassType", -1),
        ("SubhaloPos", np.inf),
        ("SubhaloPos", 1e6),
        ("SubhaloVel", np.nan),
        ("GroupFirstSub", 1500),
        ("GroupFirstSub", -2),
        ("GroupPos", np.nan),
        ("Group_M_Mean200", np.inf),
        ("Group_R_Mean200", np.nan),
    ],
)
def test_read_rejects_out_of_range_values(directory, fields, field, value):
    fields[field][0] = value
    write_catalog(directory, fields)
    assert_input_error(f"{field} in .* outside the valid range", path=directory)


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ({"HubbleParam": 0.0}, "invalid header"),
        ({"Redshift": np.nan}, "invalid header"),
        ({"UnitLength_in_cm": 3.085678e24}, "other fields or units: UnitLength_in_cm"),
    ],
)
def test_read_rejects_invalid_header(directory, fields, header, pattern):
    assert_input_error(pattern, path=write_catalog(directory, fields, **header))


def test_read_rejects_catalog_without_galaxies(directory, fields):
    pattern = r"dataset\.min_log_mstar=13\.0\. Set it below 1\d\."
    assert_input_error(pattern, path=write_catalog(directory, fields), min_log_mstar=13)
    fields["SubhaloStellarPhotometrics"][:] = 1e37
    assert_input_error(r"dataset\.band=null", path=write_catalog(directory, fields), band="g")
    fields["SubhaloMassType"][:, 4] = 0
    assert_input_error("has no stars", path=write_catalog(directory, fields))
    write_catalog(directory, {name: values[:0] for name, values in fields.items()}, redshift=20)
    assert_input_error("no Group rows at z = 20", path=directory)


def test_missing_field_error_suggests_fetch(directory):
    write_catalog(directory, generate_fields(all_fields=False))
    assert_input_error(r"no SubhaloStellarPhotometrics.*fetch again", path=directory, band="r")


@pytest.mark.parametrize("name", ["camels", "tng100"])
@pytest.mark.parametrize(
    ("file_name", "pattern"),
    [
        ("fof_subhalo_tab_005.hdf5", "has no stars"),
        ("fof_subhalo_tab_264.19.hdf5", "one of 20 chunks of a Gadget-4 catalogue"),
    ],
)
def test_read_rejects_unsupported_real_files(real_data, name, file_name, pattern):
    assert_input_error(pattern, name, path=real_data / "other-subfind" / file_name)


@pytest.mark.parametrize(
    ("requirements", "pattern"),
    [
        ({"columns": ["colour"]}, "no column 'colour'. Choose sfr, .*g_r"),
        ({"columns": ["GroupPos[0]"]}, "galaxies have no column"),
        ({"halo_columns": ["Group/../x"]}, "halos have no column .* concentration"),
        ({"halo_columns": ["log_mbh"]}, "has no GroupBHMass"),
        ({"halo_columns": ["GroupMassType"]}, r"from GroupMassType\[0\] to GroupMassType\[5\]"),
        ({"columns": ["SubhaloPos[3]"]}, r"to SubhaloPos\[2\]"),
        ({"columns": ["SubhaloSFR[0]"]}, "Use SubhaloSFR, with no"),
    ],
)
def test_read_rejects_unknown_columns(directory, fields, requirements, pattern):
    dataset = build_dataset(path=write_catalog(directory, fields))
    with pytest.raises(InputError, match=pattern):
        read_subfind(dataset, RequiredData(**requirements))
