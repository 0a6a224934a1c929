"""`halo-rf fetch` as a subprocess, which is killed or runs out of disk space."""

import os
import random
import resource
import subprocess
import sys
import time
from contextlib import closing

import pytest

from halo_rf.catalogs.catalog import RequiredData
from halo_rf.catalogs.subfind.read import read_subfind
from halo_rf.errors import InputError
from tests.catalogs.download.fake_tng_server import API_KEY, TOKEN, FakeTngServer
from tests.subfind_files import assert_boxes_equal, build_dataset, generate_fields, get_chunk_path

pytestmark = pytest.mark.slow

KILL_COUNT = 10


@pytest.fixture
def server(tmp_path):
    with closing(FakeTngServer(tmp_path / "server", generate_fields(4000, 40_000))) as server:
        yield server


def start_fetch(server, root, *overrides, **popen_options):
    command = [sys.executable, "-m", "halo_rf", "fetch", "dataset=tng100", f"dataset.root='{root}'"]
    command += [f"fetch.api_url={server.url}", "fetch.retries=0", *overrides]
    return subprocess.Popen(
        command,
        cwd=root.parent,
        env={**os.environ, "TNG_API_KEY": API_KEY},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **popen_options,
    )


def run_fetch(server, root, *overrides):
    """Run the command, assert that it succeeds, and return its output."""
    process = start_fetch(server, root, *overrides)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    return output


def is_readable(server, root, halo_mass):
    """Return whether the download has `halo_mass`. If so, assert that it equals the original."""
    requirements = RequiredData(halo_mass=halo_mass)
    try:
        actual = read_subfind(build_dataset(root=root, cache=False), requirements)
    except InputError as error:
        assert "fetch" in str(error)
        return False
    expected = read_subfind(build_dataset(path=server.directory, cache=False), requirements)
    assert_boxes_equal(actual, expected)
    return True


def wait_for_requests(server, request_count, process):
    while len(server.requests) < request_count and process.poll() is None:
        time.sleep(0.0005)


@pytest.mark.parametrize("route", ["fields", "chunks"])
def test_random_kills_preserve_completed_fields(server, root, route):
    """Kill first downloads and additions, and repeat them until they are complete."""
    rng = random.Random(0)
    if route == "chunks":
        server.inject_failure("api", r"\?", 504)
    server.seconds_per_block = 0.0003
    kill_count = iteration = 0
    while kill_count < KILL_COUNT:
        iteration += 1
        root, completed_masses = root.with_name(f"root {iteration}"), []
        for halo_mass in ("200m", "200c"):
            while halo_mass not in completed_masses:
                server.requests.clear()
                process = start_fetch(server, root, f"selection.halo_mass={halo_mass}")
                if kill_count < KILL_COUNT:
                    wait_for_requests(server, rng.randint(3, 10), process)
                    time.sleep(rng.uniform(0, 0.06))
                    process.kill()
                output, _ = process.communicate(timeout=120)
                assert process.returncode in (0, -9), output
                kill_count += process.returncode == -9
                assert all(is_readable(server, root, mass) for mass in completed_masses)
                if is_readable(server, root, halo_mass):
                    completed_masses.append(halo_mass)
        run_fetch(server, root)
        assert [path.name for path in root.rglob("*.hdf5")] == ["fof_subhalo_tab_099.0.hdf5"]


def test_killed_fetch_resumes_without_repeating_bytes(server, root):
    server.seconds_per_block = 0.002
    process = start_fetch(server, root)
    while not any(path.stat().st_size for path in root.rglob("SubhaloMassType*.part")):
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.communicate()
    server.requests.clear()
    run_fetch(server, root)
    assert not server.get_requests("data", "Group")
    assert "range" in server.get_requests("data", "SubhaloMassType")[0].headers
    assert is_readable(server, root, "200m")


@pytest.mark.parametrize("max_file_size", [300_000, 1_200_000], ids=["download", "assembly"])
def test_full_disk_is_reported_and_recoverable(server, root, max_file_size):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))

    process = start_fetch(server, root, preexec_fn=limit_file_size)
    output, _ = process.communicate(timeout=120)
    assert process.returncode > 0
    assert "cannot be stored" in output
    assert "Traceback" not in output
    assert not get_chunk_path(root / "TNG100-1/output", 0).exists()
    run_fetch(server, root)
    assert is_readable(server, root, "200m")


def test_verbose_fetch_prints_and_stores_no_secret(server, root):
    output = run_fetch(server, root, "hydra.verbose=true")
    contents = [path.read_bytes() for path in root.parent.rglob("*") if path.is_file()]
    for secret in (API_KEY, TOKEN):
        assert secret not in output
        assert not any(secret.encode() in content for content in contents)
