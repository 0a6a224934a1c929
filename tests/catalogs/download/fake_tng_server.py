"""A fake TNG service on the loopback interface: an API host that redirects to a data host."""

import hashlib
import io
import json
import math
import random
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import h5py

from tests.subfind_files import BOX_SIZE, OMEGA_M, H, get_chunk_path, write_catalog

API_KEY = "0123456789abcdef-secret-key"
TOKEN = "signed-token"
SIMULATIONS = ("TNG100-1", "TNG300-1", "Illustris-1")
CHUNK_COUNT = 5


@dataclass
class Request:
    host: str  # "api" or "data"
    path: str
    headers: dict


@dataclass
class FailureRule:
    host: str
    pattern: str
    failure: object
    remaining_count: float


class FakeTngServer:
    """Serves `fields` as every simulation, and writes them as a catalogue in `directory`."""

    def __init__(self, directory, fields, ssl_context=None):
        self.fields, self.ssl_context = fields, ssl_context
        self.directory = write_catalog(directory, fields, chunk_count=CHUNK_COUNT)
        self.files = {
            f"groupcat-99.{chunk}.hdf5": get_chunk_path(directory, chunk).read_bytes()
            for chunk in range(CHUNK_COUNT)
        }
        self.checksums = "".join(
            f"{hashlib.sha256(body).hexdigest()}  fof_subhalo_tab_099.{chunk}.hdf5\n"
            for chunk, body in enumerate(self.files.values())
        )
        self.files |= {name: encode_field(name, values) for name, values in fields.items()}
        self.requests, self.failure_rules = [], []
        self.supports_ranges = self.reports_group_count = True
        self.seconds_per_block = 0
        self.http_servers = {host: self._start_server(host) for host in ("api", "data")}
        self.url = f"{self.get_origin('api')}/api/"

    def inject_failure(self, host, pattern, failure, count=math.inf):
        """Respond with `failure` to the next `count` requests to `host` that match `pattern`.

        `failure` is a status, (status, headers), "truncated", "corrupt", or a function that
        returns one of those or None.
        """
        self.failure_rules.append(FailureRule(host, pattern, failure, count))

    def inject_random_failures(self, seed, probability=0.3):
        """Make the data host respond to any request with 403 or 504, with `probability`."""
        rng = random.Random(seed)
        self.inject_failure(
            "data", "", lambda: rng.choice([403, 504]) if rng.random() < probability else None
        )

    def inject_gateway_timeout(self, field, seconds=0, host="data"):
        """Respond to every request for `field` with 504, after `seconds`."""
        self.inject_failure(host, field, lambda: time.sleep(seconds) or 504)

    def get_requests(self, host, pattern=""):
        return [
            request
            for request in self.requests
            if request.host == host and re.search(pattern, request.path)
        ]

    def get_origin(self, host, scheme=None):
        scheme = scheme or ("https" if self.ssl_context else "http")
        return f"{scheme}://127.0.0.1:{self.http_servers[host].server_port}"

    def close(self):
        for http_server in self.http_servers.values():
            http_server.shutdown()
            http_server.server_close()

    def consume_failure(self, request):
        for rule in self.failure_rules:
            is_match = rule.host == request.host and re.search(rule.pattern, request.path)
            if is_match and rule.remaining_count:
                rule.remaining_count -= 1
                return rule.failure() if callable(rule.failure) else rule.failure
        return None

    def handle_api_request(self, request):
        if request.headers.get("api-key") != API_KEY:
            return 403, {}, b"Forbidden"
        url = urlsplit(request.path)
        simulation, _, resource = url.path.removeprefix("/api/").partition("/")
        name = parse_qsl(url.query)[-1][1] if url.query else resource.removeprefix("files/")
        if simulation not in SIMULATIONS:
            return 404, {}, b""
        if name in self.files:  # every redirect has a new token, and the scheme http
            token = f"{TOKEN}-{len(self.requests)}"
            return 302, {"Location": f"{self.get_origin('data', 'http')}/{name}?token={token}"}, b""
        if url.query:
            return 400, {}, b"No such field"
        if resource == "checksums/groupcat-99/":
            return 200, {}, self.checksums.encode()
        document = self._build_json_resources(simulation).get(resource)
        return (200, {}, json.dumps(document).encode()) if document else (404, {}, b"")

    def handle_data_request(self, request):
        body = self.files[urlsplit(request.path).path[1:]]
        range_match = re.fullmatch(r"bytes=(\d+)-", request.headers.get("range", ""))
        if not (range_match and self.supports_ranges):
            return 200, {}, body
        start, size = int(range_match[1]), len(body)
        if start >= size:
            return 416, {}, b""
        return 206, {"Content-Range": f"bytes {start}-{size - 1}/{size}"}, body[start:]

    def _build_json_resources(self, simulation):
        run = {"boxsize": BOX_SIZE, "hubble": H, "omega_0": OMEGA_M}
        run["num_files_groupcat"] = CHUNK_COUNT
        snapshot = {"redshift": 0.0, "num_groups_subfind": len(self.fields["SubhaloPos"])}
        if self.reports_group_count:
            snapshot["num_groups_fof"] = len(self.fields["GroupPos"])
        files_url = f"{self.get_origin('api', 'http')}/api/{simulation}/files"
        urls = [f"{files_url}/groupcat-99.{chunk}.hdf5" for chunk in reversed(range(CHUNK_COUNT))]
        return {"": run, "snapshots/99/": snapshot, "files/groupcat-99/": {"files": urls}}

    def _start_server(self, host):
        http_server = ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler)
        http_server.tng_server, http_server.host = self, host
        http_server.handle_error = lambda *_: None  # clients disconnect deliberately
        if self.ssl_context:
            http_server.socket = self.ssl_context.wrap_socket(http_server.socket, server_side=True)
        threading.Thread(target=http_server.serve_forever, args=(0.005,), daemon=True).start()
        return http_server


def encode_field(name, values):
    """Return the response to a single-field request: an HDF5 file with no header."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file[f"{'Subhalo' if name.startswith('Subhalo') else 'Group'}/{name}"] = values
    return buffer.getvalue()


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        tng_server = self.server.tng_server
        request_headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.server.host, self.path, request_headers)
        tng_server.requests.append(request)
        status, headers, body = getattr(tng_server, f"handle_{request.host}_request")(request)
        failure = tng_server.consume_failure(request)
        if isinstance(failure, int | tuple):
            status, headers = failure if isinstance(failure, tuple) else (failure, {})
            body = f"Failed: {self.path} {self.headers}".encode()  # error pages quote the request
        elif failure == "corrupt":
            body = body[:-1] + bytes([body[-1] ^ 1])
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if failure == "truncated":
            body = body[: (len(body) + 1) // 2]
        for start in range(0, len(body), 4096):
            self.wfile.write(body[start : start + 4096])
            if tng_server.seconds_per_block:
                time.sleep(tng_server.seconds_per_block)

    def log_message(self, *_):
        pass
