"""`fetch_catalog` and the `fetch` command, against the fake server."""

import logging
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from traceback import format_exception

import h5py
import illustris_python
import numpy as np
import pandas as pd
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from halo_rf.catalogs.catalog import VELOCITY_COLUMNS, RequiredData
from halo_rf.catalogs.download import client
from halo_rf.catalogs.download.client import FetchSettings
from halo_rf.catalogs.download.fetch import fetch_catalog
from halo_rf.catalogs.subfind.read import read_subfind
from halo_rf.config import load_preset
from halo_rf.errors import InputError
from halo_rf.types import ignore_progress
from tests.catalogs.download.fake_tng_server import (
    API_KEY,
    CHUNK_COUNT,
    TOKEN,
    FakeTngServer,
    encode_field,
)
from tests.subfind_files import (
    H,
    assert_boxes_equal,
    build_dataset,
    generate_fields,
    get_chunk_path,
    write_catalog,
)

PAPER_REQUIREMENTS = RequiredData()
PAPER_FIELDS = {"GroupFirstSub", "GroupPos", "Group_M_Mean200", "Group_R_Mean200"}
PAPER_FIELDS |= {"SubhaloFlag", "SubhaloMassType", "SubhaloPos"}
FIELD_PATTERN, CHUNK_PATTERN = r"\?(Group|Subhalo)=", r"groupcat-99\.\d+\.hdf5"
DEFAULT_RETRIES = {"retries": load_preset("fetch", "default")["retries"]}


def run_fetch(
    server,
    root,
    name="tng100",
    requirements=PAPER_REQUIREMENTS,
    *,
    api_key=API_KEY,
    progress=ignore_progress,
    notify=print,
    settings=None,
    **dataset_overrides,
):
    overrides = {"api_url": server.url, "retries": 2, "first_wait_seconds": 0} | (settings or {})
    settings = FetchSettings.parse(load_preset("fetch", "default", **overrides))
    dataset = build_dataset(name, root=root, **dataset_overrides)
    return fetch_catalog(dataset, requirements, settings, api_key, progress, notify)


def get_catalog_path(root, simulation="TNG100-1"):
    return get_chunk_path(root / simulation / "output", 0)


def assert_downloaded(root, server, field_names=PAPER_FIELDS, simulation="TNG100-1"):
    """Assert that the catalogue has exactly `field_names`, and that no staged file remains."""
    path = get_catalog_path(root, simulation)
    with h5py.File(path) as file:
        actual = {
            name: data[()] for name, data in (*file["Group"].items(), *file["Subhalo"].items())
        }
    np.testing.assert_equal(actual, {name: server.fields[name] for name in field_names})
    assert {entry.name for entry in path.parent.iterdir()} <= {path.name, ".download.lock"}


def assert_reads_like_original(root, server, requirements=PAPER_REQUIREMENTS):
    actual = read_subfind(build_dataset(root=root), requirements)
    assert_boxes_equal(actual, read_subfind(build_dataset(path=server.directory), requirements))


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_fetch_downloads_both_boxes(server, root):
    directories = run_fetch(server, root, "tng")
    assert directories == [root / "TNG100-1/output", root / "TNG300-1/output"]
    assert_downloaded(root, server, simulation="TNG300-1")
    assert len(server.get_requests("data")) == 2 * len(PAPER_FIELDS)
    assert_reads_like_original(root, server)
    positions = illustris_python.groupcat.loadHalos(str(directories[0]), 99, ["GroupPos"])
    np.testing.assert_array_equal(positions, server.fields["GroupPos"])


def test_progress_runs_from_zero_to_total(server, root):
    server.inject_failure("api", "SubhaloPos", 504)
    calls = {}
    run_fetch(server, root, progress=lambda task, *step: calls.setdefault(task, []).append(step))
    assert {"Downloading GroupPos (MB)", "Downloading TNG100-1 chunks"} <= set(calls)
    assert all(steps[0][0] == 0 and steps[-1][0] == steps[-1][1] for steps in calls.values())


def test_repeated_fetch_sends_no_request(server, root):
    run_fetch(server, root)
    server.requests.clear()
    assert run_fetch(server, root) == [root / "TNG100-1/output"]
    assert not server.requests


def test_concurrent_fetches_download_once(server, root):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: run_fetch(server, root), range(3)))
    assert_downloaded(root, server)
    assert len(server.get_requests("data")) == len(PAPER_FIELDS)


@pytest.mark.parametrize("route", ["fields", "chunks"])
def test_fetch_adds_missing_fields(server, root, route):
    run_fetch(server, root)
    requirements = RequiredData(halo_mass="500c", velocities=True)
    with pytest.raises(InputError, match=r"no Group_M_Crit500.*fetch again"):
        read_subfind(build_dataset(root=root), requirements)
    server.requests.clear()
    if route == "chunks":
        server.inject_failure("api", FIELD_PATTERN, 504)
    run_fetch(server, root, requirements=requirements)
    assert len(server.get_requests("data")) == (3 if route == "fields" else CHUNK_COUNT)
    new_fields = {"Group_M_Crit500", "Group_R_Crit500", "SubhaloVel"}
    assert_downloaded(root, server, PAPER_FIELDS | new_fields)
    assert VELOCITY_COLUMNS[0] in read_subfind(build_dataset(root=root), requirements).galaxies


def test_fetch_extends_format_1_catalog(server, root):
    """The attributes are those that release 0.2.0 wrote."""
    write_catalog(
        root / "TNG100-1/output",
        {name: server.fields[name] for name in PAPER_FIELDS - {"SubhaloFlag"}},
        chunk_count=1,
        halo_rf_format=1,
        halo_rf_simulation="TNG100-1",
        halo_rf_absent_fields="SubhaloFlag",
    )
    assert len(read_subfind(build_dataset(root=root), PAPER_REQUIREMENTS).halos)
    run_fetch(server, root, requirements=RequiredData(velocities=True))
    assert_downloaded(root, server, PAPER_FIELDS - {"SubhaloFlag"} | {"SubhaloVel"})


def test_fetch_rejects_catalog_of_later_format(server, root):
    run_fetch(server, root)
    with h5py.File(get_catalog_path(root), "a") as file:
        file["Header"].attrs["halo_rf_format"] += 1
    expected = read_all_files(root)
    with pytest.raises(InputError, match="has format 2, and this halo-rf reads up to 1"):
        run_fetch(server, root, requirements=RequiredData(velocities=True))
    assert read_all_files(root) == expected


def test_failed_fetch_leaves_catalog_unchanged(server, root):
    run_fetch(server, root)
    expected = get_catalog_path(root).read_bytes()
    server.inject_failure("data", "Group_R_Crit200|groupcat", 500)
    with pytest.raises(InputError, match="HTTP 500"):
        run_fetch(server, root, requirements=RequiredData(halo_mass="200c"))
    assert get_catalog_path(root).read_bytes() == expected


@pytest.mark.parametrize("layout", ["tng", "illustris", "api"])
@pytest.mark.parametrize("chunk_count", [1, 3])
def test_fetch_never_modifies_user_catalog(server, root, layout, chunk_count):
    fields = generate_fields(all_fields=False)
    write_catalog(root / "TNG100-1/output", fields, layout=layout, chunk_count=chunk_count)
    expected = read_all_files(root)
    run_fetch(server, root)
    with pytest.raises(InputError, match=r"no SubhaloVel.*dataset.root to another directory"):
        run_fetch(server, root, requirements=RequiredData(velocities=True))
    assert read_all_files(root) == expected
    assert not server.requests


def test_fetch_does_not_overwrite_incomplete_user_catalog(server, root):
    get_chunk_path(write_catalog(root / "TNG100-1/output", generate_fields()), 0).unlink()
    expected = read_all_files(root)
    with pytest.raises(InputError, match=r"chunk 0 is missing.*another directory"):
        run_fetch(server, root)
    assert read_all_files(root) == expected


def test_fetch_rejects_catalog_of_other_simulation(server, root):
    run_fetch(server, None, path=root)
    with pytest.raises(InputError, match="from TNG100-1, not TNG300-1"):
        run_fetch(server, None, "tng300", path=root)


@pytest.mark.parametrize("status", [504, 400])
def test_fetch_falls_back_to_chunks(server, root, status):
    server.inject_failure("api", "Subhalo=SubhaloMassType", status)
    run_fetch(server, root)
    assert_downloaded(root, server)
    assert len(server.get_requests("api", "SubhaloMassType")) == (4 if status == 504 else 1)
    assert len(server.get_requests("data", CHUNK_PATTERN)) == CHUNK_COUNT


@pytest.mark.parametrize("host", ["api", "data"])
def test_field_timeouts_trigger_early_fallback_with_size_notice(server, root, host):
    server.inject_gateway_timeout("SubhaloMassType", host=host)
    notices = []

    def record_notice(message):
        notices.append((message, server.get_requests("data", CHUNK_PATTERN)))

    run_fetch(server, root, settings=DEFAULT_RETRIES, notify=record_notice)
    assert_downloaded(root, server)
    assert len(server.get_requests(host, "SubhaloMassType")) == 5  # one is after the first chunk
    ((message, earlier_chunk_requests),) = notices
    assert "SubhaloMassType" in message and "up to 5 chunks, or about 1 MB" in message
    assert not earlier_chunk_requests


def test_field_deadline_stops_retries(server, root):
    server.inject_gateway_timeout("SubhaloMassType", seconds=0.05)
    run_fetch(server, root, settings=DEFAULT_RETRIES | {"field_patience_seconds": 0.04})
    assert_downloaded(root, server)
    assert len(server.get_requests("data", "SubhaloMassType")) == 2


@pytest.mark.parametrize("seed", range(1, 4))
def test_intermittent_failures_avoid_full_download(server, root, seed):
    server.inject_random_failures(seed)
    run_fetch(server, root, settings=DEFAULT_RETRIES)
    assert_downloaded(root, server)
    assert len(server.get_requests("data")) > len(PAPER_FIELDS)
    assert not server.get_requests("data", r"groupcat-99\.[1-4]")


@pytest.mark.parametrize("status", [403, 503, 504])
def test_fetch_after_outage_requests_single_fields(server, root, status):
    server.inject_failure("data", "", status)
    with pytest.raises(InputError, match=f"HTTP {status}.*fetch again later"):
        run_fetch(server, root)
    server.failure_rules.clear()
    server.requests.clear()
    run_fetch(server, root)
    assert_downloaded(root, server)
    assert not server.get_requests("data", CHUNK_PATTERN)


@pytest.mark.parametrize("reports_group_count", [True, False])
def test_fetch_returns_to_single_fields_when_outage_ends(server, root, reports_group_count):
    server.reports_group_count = reports_group_count
    server.inject_failure("data", "GroupPos|groupcat", 504, count=4)
    run_fetch(server, root)
    assert_downloaded(root, server)
    assert not server.get_requests("data", r"groupcat-99\.[1-4]")


@pytest.mark.parametrize("route", ["fields", "chunks"])
def test_fetch_adds_fields_for_columns_but_not_hosts(server, root, route):
    run_fetch(server, root)
    if route == "chunks":
        server.inject_failure("api", FIELD_PATTERN, 504)
    requirements = RequiredData(
        fof_hosts=True, columns=["sfr", "log_mgas"], halo_columns=["GroupMassType[0]"]
    )
    run_fetch(server, root, requirements=requirements)
    assert_downloaded(root, server, PAPER_FIELDS | {"SubhaloSFR", "GroupMassType"})
    assert_reads_like_original(root, server, requirements)


def test_unknown_field_fails_at_first_nonempty_chunk(server, root):
    with pytest.raises(InputError, match="TNG100-1 has no SubhaloSfr"):
        run_fetch(server, root, requirements=RequiredData(columns=["SubhaloSfr"]))
    run_fetch(server, root)
    assert_downloaded(root, server)
    assert len(server.get_requests("data", CHUNK_PATTERN)) == 2  # the first is empty


@pytest.mark.parametrize("reports_group_count", [True, False])
@pytest.mark.parametrize("field", ["Group_M_Mean200", "SubhaloPos"])
def test_fetch_discards_short_field(server, root, field, reports_group_count):
    server.reports_group_count = reports_group_count
    server.files[field] = encode_field(field, server.fields[field][:-1])
    run_fetch(server, root)
    assert_downloaded(root, server)


def test_fetch_discards_html_response(server, root):
    server.files["GroupPos"] = b"<html>Down for maintenance</html>"
    run_fetch(server, root)
    assert_downloaded(root, server)


def test_fetch_rejects_chunks_that_contradict_api_count(server, root):
    server.fields["SubhaloPos"] = server.fields["SubhaloPos"][:-1]  # changes the API's count
    with pytest.raises(InputError, match=r"900 rows of Subhalo.* inconsistent with the API"):
        run_fetch(server, root)
    assert not get_catalog_path(root).exists()


def test_fetch_discards_chunk_with_wrong_checksum(server, root):
    server.inject_failure("api", FIELD_PATTERN, 504)
    server.inject_failure("data", r"groupcat-99\.3", "corrupt", count=4)
    with pytest.raises(InputError, match=r"groupcat-99\.3\.hdf5.*corrupt"):
        run_fetch(server, root)
    with pytest.raises(InputError, match="contains no Subfind catalogue"):
        read_subfind(build_dataset(root=root), PAPER_REQUIREMENTS)
    server.requests.clear()
    run_fetch(server, root)
    assert_downloaded(root, server)
    chunk_numbers = [request.path.split(".")[1] for request in server.get_requests("data")]
    assert chunk_numbers == ["3", "3", "4"]


def test_fetch_downloads_chunks_again_for_new_fields(server, root):
    server.inject_failure("api", FIELD_PATTERN, 504)
    server.inject_failure("data", r"groupcat-99\.3", 500, count=3)
    with pytest.raises(InputError):
        run_fetch(server, root)
    run_fetch(server, root, requirements=RequiredData(velocities=True))
    assert_downloaded(root, server, PAPER_FIELDS | {"SubhaloVel"})


def test_fetch_records_absent_flag_field(tmp_path, root):
    fields = generate_fields(60, 900)
    del fields["SubhaloFlag"], fields["SubhaloVel"]
    with closing(FakeTngServer(tmp_path / "server", fields)) as server:
        for _ in range(2):
            run_fetch(server, root, "illustris", snapshot=99)
        assert_downloaded(root, server, PAPER_FIELDS - {"SubhaloFlag"}, "Illustris-1")
        assert len(server.get_requests("data", CHUNK_PATTERN)) == 2  # the first is empty
        with pytest.raises(InputError, match="Illustris-1 has no SubhaloVel"):
            run_fetch(server, root, "illustris", RequiredData(velocities=True), snapshot=99)


def test_truncated_transfer_resumes_without_counting_retries(server, root):
    server.inject_failure("data", "SubhaloMassType", "truncated", count=4)
    run_fetch(server, root, settings={"retries": 0})
    assert_downloaded(root, server)
    requests = server.get_requests("data", "SubhaloMassType")
    ranges = [request.headers.get("range", "bytes=0-") for request in requests]
    offsets = [int(header.removeprefix("bytes=").removesuffix("-")) for header in ranges]
    assert len(offsets) == 5
    assert offsets == sorted(set(offsets))


def test_transfer_restarts_if_server_ignores_range(server, root):
    server.supports_ranges = False
    server.inject_failure("data", "SubhaloMassType", "truncated", count=2)
    run_fetch(server, root)
    assert_downloaded(root, server)
    assert not server.get_requests("data", CHUNK_PATTERN)


def run_interrupted_fetch(server, root):
    """Run a fetch that fails after half of SubhaloPos."""
    server.inject_failure("data", "SubhaloPos", "truncated", count=1)
    server.inject_failure("data", "SubhaloPos", 429, count=3)
    with pytest.raises(InputError, match="too many requests"):
        run_fetch(server, root)
    assert not get_catalog_path(root).exists()
    server.requests.clear()


def test_fetch_resumes_interrupted_download(server, root):
    run_interrupted_fetch(server, root)
    run_fetch(server, root)
    assert_downloaded(root, server)
    assert ["range" in request.headers for request in server.get_requests("data")] == [True, False]


def test_fetch_replaces_stale_or_corrupt_staged_files(server, root):
    run_interrupted_fetch(server, root)
    next(root.rglob("GroupPos.hdf5")).write_bytes(b"")
    server.fields["SubhaloPos"] = server.fields["SubhaloPos"].astype(float) + 1
    server.files["SubhaloPos"] = encode_field("SubhaloPos", server.fields["SubhaloPos"])
    run_fetch(server, root)
    assert_downloaded(root, server)


def test_retry_renews_expired_token(server, root):
    server.inject_failure("data", "GroupPos", 403, count=2)
    run_fetch(server, root)
    assert len({request.path for request in server.get_requests("data", "GroupPos")}) == 3
    assert_downloaded(root, server)


def test_backoff_doubles_and_follows_retry_after_up_to_limit(server, root, monkeypatch):
    sleep_seconds, reported_delays = [], []
    monkeypatch.setattr(client.time, "sleep", sleep_seconds.append)
    server.inject_failure("api", "GroupPos", 503, count=3)
    server.inject_failure("api", "GroupPos", (429, {"Retry-After": "40"}), count=1)
    server.inject_failure("api", "GroupPos", (429, {"Retry-After": "99999"}), count=1)

    def record_delay(task, completed_count, total):
        if task.startswith("Waiting") and not completed_count:
            reported_delays.append(total)

    settings = {"retries": 5, "first_wait_seconds": 2, "max_wait_seconds": 60}
    run_fetch(server, root, progress=record_delay, settings=settings)
    assert reported_delays == [2, 4, 8, 40, 60]
    assert sum(sleep_seconds) == sum(reported_delays)


def test_unresponsive_server_times_out(server, root, monkeypatch):
    monkeypatch.setattr(server, "handle_api_request", lambda request: time.sleep(0.5))
    with pytest.raises(InputError, match="ReadTimeout"):
        run_fetch(server, root, settings={"retries": 0, "read_timeout_seconds": 0.05})


def test_rejected_api_key_is_not_retried(server, root):
    with pytest.raises(InputError, match=r"rejected the API key.*TNG_API_KEY"):
        run_fetch(server, root, api_key="wrong")
    assert len(server.requests) == 1
    assert not root.exists()


@pytest.mark.parametrize("api_key", ["", " \n", "two\nlines", "clé"])
def test_malformed_api_key_is_not_sent(server, root, api_key):
    with pytest.raises(InputError, match="TNG_API_KEY is not set, or"):
        run_fetch(server, root, api_key=api_key)
    assert not server.requests


@pytest.mark.parametrize(
    "failure", [403, 500, "truncated", (302, {"Location": f"http://127.0.0.1:x/?{TOKEN}"})], ids=str
)
def test_secrets_are_absent_from_messages_logs_and_files(server, root, caplog, failure):
    caplog.set_level(logging.DEBUG)
    server.supports_ranges = False
    server.inject_failure("data", "SubhaloPos|groupcat", failure)
    tasks = []
    with pytest.raises(InputError) as error:
        run_fetch(
            server,
            root,
            api_key=f"{API_KEY}\n",
            progress=lambda task, *_: tasks.append(task),
            settings={"first_wait_seconds": 0.001},
        )
    output = f"{format_exception(error.value)} {caplog.text} {tasks} {read_all_files(root)}"
    assert API_KEY not in output
    assert TOKEN not in output
    assert all(request.headers["api-key"] == API_KEY for request in server.get_requests("api"))
    assert not any(API_KEY in str(request) for request in server.get_requests("data"))


@pytest.fixture
def tls_server(tmp_path, monkeypatch):
    """A fake server with a self-signed certificate, which is in `tmp_path / "server.pem"`."""
    key, current_time = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=fake-tng")
    validity = current_time - timedelta(1), current_time + timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *validity)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private_key = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    (tmp_path / "server.pem").write_bytes(certificate.public_bytes(pem) + private_key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    monkeypatch.setenv("no_proxy", "*")
    with closing(FakeTngServer(tmp_path / "server", generate_fields(60, 900), context)) as server:
        yield server


def test_client_upgrades_http_urls_to_https(tls_server, root, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.pem"))
    tls_server.inject_failure("api", "SubhaloPos", 504)
    run_fetch(tls_server, root)  # both hosts accept only TLS, but the API returns http:// URLs
    assert_downloaded(root, tls_server)
    assert not any(API_KEY in str(request) for request in tls_server.get_requests("data"))


def test_client_sends_nothing_to_untrusted_server(tls_server, root):
    with pytest.raises(InputError, match="CERTIFICATE_VERIFY_FAILED"):
        run_fetch(tls_server, root)
    assert not tls_server.requests


@pytest.mark.parametrize(
    "url",
    ["http://api.invalid/", "http://127.0.0.1.invalid/", "ftp://127.0.0.1/", "api", "https://a:b/"],
)
def test_settings_reject_insecure_or_malformed_api_url(url):
    with pytest.raises(InputError, match=r"fetch\.api_url"):
        FetchSettings.parse(load_preset("fetch", "default", api_url=url), "fetch")


@pytest.mark.parametrize(
    ("name", "overrides", "pattern"),
    [
        ("camels", {}, r"requires the simulation and snapshot.*dataset\.simulation=null"),
        ("tng100", {"snapshot": 123}, r"HTTP 404.*dataset\.snapshot"),
        (
            "tng",
            {"boxes": {"tng300": {"simulation": "TNG3"}}},
            r"dataset\.boxes\.tng300\.simulation",
        ),
        ("tng100", {"path": "groups_099"}, r"dataset\.root=DIR instead of dataset\.path"),
    ],
)
def test_invalid_dataset_fails_before_any_download(server, root, name, overrides, pattern):
    with pytest.raises(InputError, match=pattern):
        run_fetch(server, root, name, **overrides)
    assert not server.get_requests("data")


def test_fetch_requires_root(server):
    with pytest.raises(InputError, match=r"set dataset\.root=DIR"):
        run_fetch(server, None, "tng")


def test_fetch_reports_unwritable_root(server, root):
    root.write_text("a file")
    with pytest.raises(InputError, match=r"cannot be stored.*dataset\.root"):
        run_fetch(server, root)


def test_fetch_rejects_non_json_metadata(server, root):
    server.inject_failure("api", "TNG100-1/$", 200)
    with pytest.raises(InputError, match=r"not JSON.*fetch\.api_url") as error:
        run_fetch(server, root)
    assert API_KEY not in str(format_exception(error.value))


def test_command_adds_missing_fields_and_reports_size(server, root, cli, monkeypatch):
    monkeypatch.setenv("TNG_API_KEY", API_KEY)
    dataset = ("dataset=tng100", f"dataset.root='{root}'")
    settings = (f"fetch.api_url={server.url}", "fetch.first_wait_seconds=0")
    cli("fetch", *dataset, *settings)
    cli("sample", *dataset, "selection.members=fof", "out=first")
    message = cli.assert_input_error("sample", *dataset, "selection.halo_mass=200c")
    assert "fetch again with the same" in message
    server.inject_gateway_timeout("Group_M_Crit200")
    status, _, stderr = cli.run("fetch", *dataset, *settings, "selection.halo_mass=200c")
    assert status == 0
    assert "Group_M_Crit200" in stderr and "MB to download" in stderr
    cli("sample", *dataset, "selection.halo_mass=200c", "out=second")
    sample = pd.read_csv("second/sample.csv")
    halo_mass = server.fields["Group_M_Crit200"][sample["halo_id"]]
    np.testing.assert_allclose(sample["log_mhalo"], np.log10(halo_mass * 1e10 / H), atol=1e-4)
