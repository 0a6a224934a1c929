import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import h5py
import numpy as np
import pandas as pd
import pytest

from halo_rf.catalogs import cache
from halo_rf.catalogs.cache import load_or_build_box
from halo_rf.catalogs.catalog import RequiredData
from halo_rf.catalogs.subfind.read import read_subfind
from halo_rf.errors import InputError
from tests.subfind_files import (
    assert_boxes_equal,
    build_dataset,
    generate_fields,
    get_chunk_path,
    write_catalog,
)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HALO_RF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "boxes"


@pytest.fixture
def catalog_path(tmp_path):
    return write_catalog(tmp_path / "output", generate_fields(40, 300), redshift=0.5)


@pytest.fixture
def build_box(catalog_path):
    """A mock that returns a box, and counts its calls."""
    requirements = RequiredData(
        velocities=True, columns=["log_sfr"], halo_columns=["GroupMassType[0]"]
    )
    box = read_subfind(build_dataset(path=catalog_path, cache=False), requirements)
    return Mock(return_value=box)


def assert_returns_box(key, build_box):
    actual, expected = load_or_build_box(key, build_box), build_box.return_value
    assert_boxes_equal(actual, expected)
    assert (actual.origin, actual.cuts) == (expected.origin, expected.cuts)


def create_entry(key, build_box, cache_directory):
    """Cache the box under `key`, and return the path of the cache's only entry."""
    load_or_build_box(key, build_box)
    (path,) = cache_directory.glob("*.npz")
    return path


def read_box(path, requirements=None, **overrides):
    """Return the catalogue, and whether it was a cache miss."""
    progress, dataset = Mock(), build_dataset(path=path, **overrides)
    return read_subfind(dataset, RequiredData(**requirements or {}), progress), progress.called


def test_cache_builds_once_per_key_and_code_digest(build_box, monkeypatch):
    for key in ["a", "b", "a", "b"]:
        assert_returns_box(key, build_box)
    assert build_box.call_count == 2
    monkeypatch.setattr(cache, "compute_code_digest", lambda *paths: "edited")
    assert_returns_box("a", build_box)
    assert build_box.call_count == 3


@pytest.mark.parametrize(
    ("overrides", "expected_miss"),
    [
        ({}, False),
        ({"min_log_mhalo": 13}, False),
        ({"mstar_factor": 2}, False),
        ({"min_log_mstar": 8}, True),
        ({"stellar_aperture": "2rhalf"}, True),
        ({"band": "r"}, True),
        ({"band": None}, True),
        ({"keep_flagged": True}, True),
        ({"name": "camels", "min_log_mstar": 6}, True),
        ({"simulation": None}, True),
        ({"requirements": {"columns": ["g_r", "SubhaloMassType[0]"]}}, True),
        ({"requirements": {"halo_columns": ["concentration"]}}, True),
        ({"requirements": {"halo_mass": "vir"}}, True),
        ({"requirements": {"velocities": True}}, True),
        ({"requirements": {"fof_hosts": True}}, True),
    ],
    ids=str,
)
def test_cache_key_covers_settings(catalog_path, overrides, expected_miss):
    read_box(catalog_path, band="g")
    overrides = {"band": "g"} | overrides
    actual, is_miss = read_box(catalog_path, **overrides)
    expected, _ = read_box(catalog_path, cache=False, **overrides)
    assert is_miss == expected_miss
    assert_boxes_equal(actual, expected)
    assert (actual.origin, actual.cuts) == (expected.origin, expected.cuts)


def test_cache_detects_modified_or_missing_chunk(catalog_path):
    original_box, _ = read_box(catalog_path)
    chunk_path = get_chunk_path(catalog_path, 1)
    stat = chunk_path.stat()
    with h5py.File(chunk_path, "a") as file:
        file["Group/Group_M_Mean200"][0] *= 10
    os.utime(chunk_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    modified_box, _ = read_box(catalog_path)
    assert modified_box.halos["log_mhalo"][0] - original_box.halos["log_mhalo"][0] == pytest.approx(
        1
    )
    chunk_path.unlink()
    with pytest.raises(InputError, match="missing"):
        read_box(catalog_path)


def test_disabled_cache_writes_nothing(catalog_path, cache_directory):
    read_box(catalog_path, cache=False)
    assert not cache_directory.exists()


def test_corrupt_entry_never_changes_result(build_box, cache_directory):
    path = create_entry("key", build_box, cache_directory)
    content = path.read_bytes()
    central_directory_offsets = range(len(content) - 1400, len(content), 9)
    for offset in [*range(0, len(content), 211), *central_directory_offsets]:
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1 << offset % 8
        path.write_bytes(corrupt_content)
        assert_returns_box("key", build_box)
    for size in (0, 100, len(content) - 1):
        path.write_bytes(content[:size])
        build_box.reset_mock()
        assert_returns_box("key", build_box)
        assert_returns_box("key", build_box)
        assert build_box.call_count == 1


def test_cache_detects_corrupt_shape_of_long_array(build_box, cache_directory):
    halos = pd.DataFrame({"id": np.arange(90_000)})
    build_box.return_value = replace(build_box.return_value, halos=halos)
    path = create_entry("key", build_box, cache_directory)
    path.write_bytes(path.read_bytes().replace(b"(90000,)", b"(10000,)"))
    assert_returns_box("key", build_box)


def test_cache_does_not_load_pickles(build_box, cache_directory):
    path = create_entry("key", build_box, cache_directory)
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | {"halos.id": arrays["halos.id"].astype(object)})
    assert_returns_box("key", build_box)
    assert build_box.call_count == 2


def test_concurrent_jobs_build_once(build_box):
    def build_box_slowly():
        time.sleep(0.1)
        return build_box()

    with ThreadPoolExecutor(4) as pool:
        boxes = list(pool.map(lambda _: load_or_build_box("key", build_box_slowly), range(4)))
    assert build_box.call_count == 1
    for box in boxes:
        assert_boxes_equal(box, build_box.return_value)


def test_cache_recovers_from_kill_during_save(catalog_path, cache_directory):
    script = f"""
import os, numpy
from halo_rf.catalogs.catalog import RequiredData
from halo_rf.catalogs.subfind.read import read_subfind
from halo_rf.catalogs.subfind.datasets import Subfind
numpy.savez = lambda path, **_: (path.write_bytes(b"PK"), os.kill(os.getpid(), 9))
dataset = Subfind.model_validate_json({build_dataset(path=catalog_path).model_dump_json()!r})
read_subfind(dataset, RequiredData())
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert list(cache_directory.glob(".partial-*"))
    assert [read_box(catalog_path)[1] for _ in range(2)] == [True, False]
    assert not list(cache_directory.glob(".partial-*"))


def test_cache_tolerates_full_disk(build_box, cache_directory, monkeypatch):
    def raise_no_space(path, **arrays):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_no_space)
    assert_returns_box("key", build_box)
    assert not list(cache_directory.glob("*.npz"))


def test_cache_tolerates_unwritable_directory(build_box, cache_directory):
    cache_directory.parent.write_text("a file")
    assert_returns_box("key", build_box)


def test_cache_evicts_oldest_entry(build_box, cache_directory, monkeypatch):
    path = create_entry("old", build_box, cache_directory)
    os.utime(path, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", 1.5 * path.stat().st_size)
    for key in ("newer", "newest", "newer"):
        load_or_build_box(key, build_box)
    assert not path.exists()
    assert build_box.call_count == 3
