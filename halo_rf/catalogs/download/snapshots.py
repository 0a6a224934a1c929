"""The TNG API's metadata for a snapshot: its header, its row counts, and its chunks."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from halo_rf.catalogs.download.client import Client, RejectedRequestError
from halo_rf.catalogs.subfind.header import GROUP, SUBHALO
from halo_rf.errors import InputError, Setting

_CHUNK_PATTERN = re.compile(r"\.(\d+)\.hdf5$")
_CHECKSUM_PATTERN = re.compile(r"\b([0-9a-f]{64})\s+\S*\.(\d+)\.hdf5")


class _SimulationResponse(BaseModel):
    boxsize: float
    hubble: float
    omega_0: float
    num_files_groupcat: int


class _SnapshotResponse(BaseModel):
    redshift: float
    num_groups_subfind: int  # subhalos, despite the name
    num_groups_fof: int | None = None


class _FilesResponse(BaseModel):
    files: list[str]


@dataclass(frozen=True)
class RemoteSnapshot:
    """A group catalogue on the server."""

    simulation: str
    number: int
    header: dict[str, float]  # by Subfind's attribute names
    row_counts: dict[str, int]  # by table; the API may omit the groups
    chunk_count: int

    @property
    def url_path(self) -> str:
        """The API path that lists the chunks, or with a query returns one field."""
        return f"{self.simulation}/files/groupcat-{self.number}/"


def request_snapshot(client: Client, simulation: str, number: int, box_key: str) -> RemoteSnapshot:
    """Return snapshot `number` of `simulation`. Errors name settings under `box_key`."""
    try:
        run = _request_json(client, f"{simulation}/", _SimulationResponse)
        snapshot = _request_json(client, f"{simulation}/snapshots/{number}/", _SnapshotResponse)
    except RejectedRequestError as error:
        raise InputError(
            t"{error} Check {Setting(f'{box_key}.simulation')} and "
            t"{Setting(f'{box_key}.snapshot')}."
        ) from None
    if not snapshot.num_groups_subfind:
        raise InputError(
            t"{simulation} has no subhalos at {Setting(f'{box_key}.snapshot', number)}. "
            t"Use a later snapshot."
        )
    header = {
        "BoxSize": run.boxsize,
        "HubbleParam": run.hubble,
        "Omega0": run.omega_0,
        "OmegaLambda": 1 - run.omega_0,  # every run on the server is flat
        "Redshift": snapshot.redshift,
        "Time": 1 / (1 + snapshot.redshift),
    }
    row_counts = {SUBHALO: snapshot.num_groups_subfind}
    if snapshot.num_groups_fof:
        row_counts[GROUP] = snapshot.num_groups_fof
    return RemoteSnapshot(simulation, number, header, row_counts, run.num_files_groupcat)


def request_chunks(client: Client, snapshot: RemoteSnapshot) -> list[tuple[str, str]]:
    """Return the URL path and SHA-256 of every chunk of `snapshot`, in order."""
    urls = _request_json(client, snapshot.url_path, _FilesResponse).files
    # Only the path of a URL is used, so that every request starts at the API, over HTTPS.
    paths = (urlsplit(url).path for url in urls)
    url_paths = {int(match[1]): path for path in paths if (match := _CHUNK_PATTERN.search(path))}
    # Checksums are matched by chunk number, since their file names differ from the URLs'.
    text = client.get_text(f"{snapshot.simulation}/checksums/groupcat-{snapshot.number}/")
    checksums = {int(number): digest for digest, number in _CHECKSUM_PATTERN.findall(text.lower())}
    numbers = range(snapshot.chunk_count)
    if not all(number in url_paths and number in checksums for number in numbers):
        raise InputError(
            f"{snapshot.simulation} has {snapshot.chunk_count} chunks, but the API lists "
            f"{len(url_paths)} files and {len(checksums)} checksums. Fetch again later."
        )
    return [(url_paths[number], checksums[number]) for number in numbers]


def _request_json[T: BaseModel](client: Client, url_path: str, schema: type[T]) -> T:
    try:
        return schema.model_validate_json(client.get_text(url_path))
    except ValidationError:
        raise InputError(
            t"The response of {client.base_url.host} for {url_path} is not JSON with "
            t"{', '.join(schema.model_fields)}. Check {Setting('fetch.api_url')}, or retry later."
        ) from None
