"""Checks that a catalogue is the configured simulation, is complete, and has valid photometry."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import halo_rf
from halo_rf.catalogs.catalog import RequiredData
from halo_rf.catalogs.subfind.datasets import Subfind
from halo_rf.catalogs.subfind.fields import select_fields
from halo_rf.catalogs.subfind.read import read_subfind
from halo_rf.catalogs.subfind.simulations import SIMULATIONS, estimate_particle_mass, is_excerpt
from halo_rf.config import load_preset
from halo_rf.errors import InputError
from tests.subfind_files import H, build_dataset, generate_fields, write_catalog, write_public_run


def read_catalog(name="tng100", requirements=None, **overrides):
    return read_subfind(build_dataset(name, **overrides), RequiredData(**requirements or {}))


def apply_suggested_settings(error, name, path):
    """Read `path` with the settings that `error` suggests, and return the box's name and cuts."""
    suggestions = [setting for setting in error.message.settings if setting.value is not ...]
    overrides = {setting.key.removeprefix("dataset."): setting.value for setting in suggestions}
    name = overrides.pop("dataset", name)
    info = halo_rf.load_catalog(name, path=path, snapshot=99, **overrides).info
    return info.simulation, info.name, info.min_log_mstar, info.mstar_factor


@pytest.mark.parametrize(
    ("simulation", "h", "expected_msun"),
    [
        ("TNG100-1", H, 7.46e6),
        ("TNG100-2", H, 5.97e7),
        ("TNG300-1", H, 5.9e7),
        ("TNG50-1", H, 4.5e5),
        ("TNG-Cluster", H, 6.1e7),
        ("Illustris-1", 0.704, 6.3e6),
    ],
)
def test_particle_mass_matches_published_value(simulation, h, expected_msun):
    actual_msun = SIMULATIONS[simulation].particle_mass * 1e10 / h
    assert actual_msun == pytest.approx(expected_msun, rel=0.01)


@given(seed=st.integers(0, 1000), min_count=st.integers(1, 10**6), mass=st.floats(1e-5, 1))
def test_estimate_particle_mass_is_correct_or_none(seed, min_count, mass):
    counts = min_count + np.random.default_rng(seed).geometric(1 / min_count / 20, 3000)
    actual = estimate_particle_mass(np.append(counts * mass, 0).astype(np.float32))
    assert actual == pytest.approx(mass, rel=0.01) or (actual is None and min_count > 50)


@pytest.mark.parametrize(
    ("name", "simulation", "expected"),
    [
        ("tng300", "TNG100-1", ("tng100", 6, 1)),
        ("tng100", "Illustris-1", ("illustris", 6, 1)),
        ("tng100", "TNG100-2", ("tng100_2", 6.9, 1)),
        ("tng300", "TNG50-2", ("tng50_2", 5.8, 1)),
    ],
)
def test_other_run_error_suggests_valid_settings(tmp_path, name, simulation, expected):
    path = write_public_run(tmp_path, simulation)
    with pytest.raises(InputError, match=f"like {simulation}. But dataset.simulation is") as error:
        read_catalog(name, path=path)
    assert apply_suggested_settings(error.value, name, path) == (simulation, *expected)


@pytest.mark.parametrize(
    ("simulation", "expected"), [("TNG100-1", ("tng100", 6, 1)), ("TNG100-2", ("tng100_2", 7, 1))]
)
def test_preset_rejects_other_volume(tmp_path, simulation, expected):
    path = write_public_run(tmp_path, simulation)
    with pytest.raises(InputError, match="cuts are for TNG300-1") as error:
        read_catalog("tng300", path=path, simulation=simulation)
    assert apply_suggested_settings(error.value, "tng300", path) == (simulation, *expected)
    with pytest.raises(InputError, match=r"Set dataset\.boxes\.tng300\.simulation=TNG300-1"):
        read_catalog("tng", root=tmp_path, boxes={"tng300": {"simulation": simulation}})
    assert read_catalog("tng100", path=path, simulation=simulation).info.simulation == simulation


@pytest.mark.parametrize("simulation", ["tng300-1", "TNG300-1-excerpt", "TNG300", "TNG300_1"])
def test_simulation_name_variant_is_validated(tmp_path, simulation):
    with pytest.raises(InputError, match=r"like TNG100-1|Set it to TNG300-1"):
        read_catalog("tng300", path=write_public_run(tmp_path, "TNG100-1"), simulation=simulation)


@pytest.mark.parametrize("simulation", ["tng100-1", "TNG100-1-excerpt", "IllustrisTNG", "Astrid"])
def test_read_accepts_matching_or_custom_simulation_name(directory, fields, simulation):
    assert len(read_catalog(path=write_catalog(directory, fields), simulation=simulation).halos)


def test_unknown_run_requires_null_simulation(directory, fields):
    fields["SubhaloMassType"][:, 1] *= 2
    with pytest.raises(InputError, match=r"dataset\.simulation=null .*min_log_mstar=6\.3"):
        read_catalog(path=write_catalog(directory, fields))
    origin = read_catalog(path=directory, simulation=None).origin
    assert origin.source == "a Subfind box of 111 Mpc (snapshot 99)"


def test_cache_does_not_skip_simulation_check(directory, fields):
    read_catalog(path=write_catalog(directory, fields))
    with pytest.raises(InputError, match="like TNG100-1"):
        read_catalog(path=directory, simulation="TNG100-2")


@pytest.mark.parametrize("is_copy", [False, True])
def test_read_rejects_duplicate_box(directory, fields, is_copy):
    write_catalog(directory, fields)
    second_path = shutil.copytree(directory, directory.with_name("copy")) if is_copy else directory
    boxes = {"tng100": {"path": directory}, "tng300": {"path": second_path}}
    with pytest.raises(InputError, match=r"Set dataset\.boxes\.tng300\.path to the .* TNG300-1.$"):
        read_catalog("tng", boxes=boxes)
    boxes["tng300"]["simulation"] = None
    with pytest.raises(InputError, match="contain the same halos"):
        read_catalog("tng", boxes=boxes)


def test_excerpt_is_identified_as_partial_tng100(excerpt_path):
    box = halo_rf.load_catalog("tng100", path=excerpt_path, stellar_aperture="2rhalf")
    assert box.origin.source == "excerpt of TNG100-1 (snapshot 99)"
    assert box.info.partial
    assert read_catalog("camels", path=excerpt_path).info.partial
    with pytest.raises(InputError, match="like TNG100-1"):
        read_catalog("illustris", path=excerpt_path, snapshot=99)


@pytest.mark.parametrize(
    ("simulation", "redshift", "group_count", "min_particle_count", "expected"),
    [
        ("TNG100-1", 0, 6_291_349, 30, False),
        ("TNG100-1", 0, 6_291_000, 30, True),
        ("TNG300-1", 0, 17_600_000, 30, False),
        ("TNG300-1", 1, 1_000_000, 30, True),
        ("TNG300-1", 12, 100_000, 30, False),
        (None, 0, 20_000, 30, False),
        (None, 0, 500, 5000, True),
    ],
)
def test_is_excerpt_detects_missing_groups(
    simulation, redshift, group_count, min_particle_count, expected
):
    halo_mass = np.broadcast_to(min_particle_count * 1e-3, group_count)
    assert is_excerpt(simulation, redshift, halo_mass, 1e-3) == expected


def test_read_selects_only_zoom_targets(directory):
    fields, box_size = generate_fields(120, 1500, simulation="TNG-Cluster"), 680_000.0
    selection = select_fields(build_dataset(), RequiredData(), "TNG-Cluster")
    assert "GroupPrimaryZoomTarget" in selection.download_fields
    write_catalog(directory, fields, BoxSize=box_size)
    with pytest.raises(InputError, match="no GroupPrimaryZoomTarget"):
        read_catalog("camels", path=directory, simulation="TNG-Cluster")
    fields["GroupPrimaryZoomTarget"] = (np.arange(120) % 40 == 1).astype(np.int32)
    write_catalog(directory, fields, BoxSize=box_size)
    for simulation in ("TNG-Cluster", None):
        catalog = read_catalog("camels", path=directory, simulation=simulation)
        assert catalog.halos["id"].tolist() == [1, 41, 81]
        assert [cut.removed for cut in catalog.cuts if "zoom" in cut.reason] == [117]


@pytest.mark.parametrize(
    "options", [{"band": "r"}, {"requirements": {"columns": ["g_r"]}}], ids=str
)
@pytest.mark.parametrize("case", ["zero", "constant", "shuffled", "offset", "simba"])
def test_read_rejects_invalid_photometry(tmp_path, fields, case, options):
    photometry = fields["SubhaloStellarPhotometrics"]
    photometry[:] = {
        "zero": 0,
        "constant": -17,
        "shuffled": np.random.default_rng(0).permutation(photometry),
        "offset": photometry - 20,
        "simba": photometry,
    }[case]
    path = tmp_path / ("SIMBA" if case == "simba" else "LH_0")
    write_catalog(path, fields, layout="camels")
    with pytest.raises(InputError, match=r"contains no magnitudes. Set dataset\.band=null"):
        read_catalog("camels", path=path, **options)
    assert len(read_catalog("camels", path=path).halos)


@pytest.mark.parametrize("name", ["mock", "Mock", "mock_tng100"])
def test_name_rejects_mock_prefix(name):
    with pytest.raises(InputError, match=f"dataset.name={name} .*reserved for generated data"):
        Subfind.parse(load_preset("dataset", "tng100") | {"name": name}, "dataset")
