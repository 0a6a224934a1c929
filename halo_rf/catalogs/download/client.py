"""An HTTP client for the TNG API, with one retry policy and resumable downloads.

Downloads redirect to a data host, with a token in the URL. Neither that URL nor the API key may
reach a message or a log, so errors name a request by its API path, and never quote a response.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import httpx
from pydantic import Field, field_validator

from halo_rf.config import Settings
from halo_rf.errors import InputError, Setting
from halo_rf.logs import suppress_logger
from halo_rf.types import Progress, ignore_progress

_MAX_REDIRECTS = 5
_MEGABYTE = 10**6

Seconds = Annotated[float, Field(ge=0, le=86_400)]
RetryCount = Annotated[int, Field(ge=0, le=100, strict=True)]


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address. A host name can resolve to any address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return False


class FetchSettings(Settings):
    """`conf/fetch/default.yaml`. Settings are logged, so they exclude the API key."""

    api_url: str
    retries: RetryCount
    field_retries: RetryCount
    field_patience_seconds: Seconds
    first_wait_seconds: Seconds
    max_wait_seconds: Seconds
    connect_timeout_seconds: Annotated[Seconds, Field(gt=0)]
    read_timeout_seconds: Annotated[Seconds, Field(gt=0)]

    @field_validator("api_url")
    @classmethod
    def _validate_api_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0 or parts.query or parts.fragment or parts.username:
            raise ValueError(
                "it must be a URL with no query, fragment or user name, such as "
                "https://www.tng-project.org/api/"
            )
        if parts.scheme != "https" and not (parts.scheme == "http" and is_loopback(parts.hostname)):
            raise ValueError("the API key is sent only over https, or over http to 127.0.0.1")
        return url.rstrip("/") + "/"


class RetryableError(Exception):
    """A failure that may be temporary. `retry_after` is the server's requested delay in seconds."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class RateLimitError(RetryableError):
    """HTTP 429."""


class RequestTimeoutError(RetryableError):
    """HTTP 504, or no response. For a large field, this can happen on every request."""


class UnavailableError(InputError):
    """One resource cannot be downloaded, but another route to the same data may work."""


class RejectedRequestError(UnavailableError):
    """The API rejected the request itself, so a retry cannot succeed."""


class Client:
    """A session with the API; see `open_client`. A `url_path` is relative to `settings.api_url`."""

    def __init__(
        self, session: httpx.Client, settings: FetchSettings, api_key: str, progress: Progress
    ) -> None:
        self.settings, self.progress = settings, progress
        self.base_url = httpx.URL(settings.api_url)
        self._session, self._api_key = session, api_key

    def get_text(self, url_path: str) -> str:
        """Return the body of the small resource at `url_path`."""

        def send_request() -> str:
            with self._open_response(url_path) as response:
                response.read()
                return response.text

        return self._retry_request(url_path, send_request)

    def download_file(
        self,
        url_path: str,
        target_path: Path,
        store_file: Callable[[Path], None],
        max_timeouts: int | None = None,
        show_progress: bool = False,
    ) -> None:
        """Download `url_path` to a temporary file beside `target_path`, and call `store_file`.

        The download is retried if `store_file` raises InputError. For `max_timeouts`, see
        `_retry_request`.
        """
        progress = self.progress if show_progress else ignore_progress

        def send_request() -> None:
            partial_path = self._receive_file(url_path, target_path, progress)
            try:
                store_file(partial_path)
            except InputError:
                partial_path.unlink()
                raise RetryableError("the received file is corrupt") from None
            partial_path.unlink()

        self._retry_request(
            url_path, send_request, max_timeouts, lambda: _get_resume_offset(target_path)
        )

    def _retry_request[T](
        self,
        url_path: str,
        send_request: Callable[[], T],
        max_timeouts: int | None = None,
        get_offset: Callable[[], int] = lambda: 0,
    ) -> T:
        """Return the result of `send_request`, retrying a RetryableError with exponential backoff.

        A failed request that advanced `get_offset()` is resumed at once, and is not counted. With
        `max_timeouts`, stop at that many timeouts, or at one after `field_patience_seconds`.
        """
        settings, offset = self.settings, get_offset()
        deadline = time.monotonic() + settings.field_patience_seconds
        retry_count = timeout_count = 0
        while True:
            try:
                return send_request()
            except RetryableError as error:
                previous_offset, offset = offset, get_offset()
                if offset > previous_offset:
                    continue
                should_stop = retry_count >= settings.retries
                if max_timeouts and isinstance(error, RequestTimeoutError):
                    timeout_count += 1
                    should_stop |= timeout_count >= max_timeouts or time.monotonic() >= deadline
                if should_stop:
                    # A rate-limited client must not send hundreds of requests by another route.
                    is_rate_limited = isinstance(error, RateLimitError)
                    raise (InputError if is_rate_limited else UnavailableError)(
                        t"{url_path} could not be downloaded from {self.base_url.host} ({error}). "
                        t"The download can be resumed: fetch again later, or increase "
                        t"{Setting('fetch.retries')}."
                    ) from None
                delay = max(settings.first_wait_seconds * 2.0**retry_count, error.retry_after)
                delay = min(delay, settings.max_wait_seconds)
                self._wait_seconds(delay, f"Waiting to retry ({error})")
                retry_count += 1

    def _wait_seconds(self, seconds: float, task: str) -> None:
        """Sleep for `seconds`, and report the progress of `task` about once a second."""
        step_count = math.ceil(seconds)
        for step in range(step_count):
            self.progress(task, step, step_count)
            time.sleep(seconds / step_count)
        if step_count:
            self.progress(task, step_count, step_count)

    def _receive_file(self, url_path: str, target_path: Path, progress: Progress) -> Path:
        """Send one request, for the remaining bytes if possible, and return the complete file."""
        path, offset = _find_partial_file(target_path), _get_resume_offset(target_path)
        size = _get_expected_size(path) if path else 0
        if path and 0 < offset == size:
            return path
        with self._open_response(url_path, offset) as response:
            is_continuation = (
                response.status_code == httpx.codes.PARTIAL_CONTENT
                and response.headers.get("content-range") == f"bytes {offset}-{size - 1}/{size}"
            )
            if not (path and is_continuation):
                if path:
                    path.unlink()
                if response.status_code != httpx.codes.OK:
                    raise RetryableError("the file has changed on the server")
                size = int(response.headers.get("content-length", 0))
                path = target_path.with_name(f"{target_path.name}.{size}.part")
            task = f"Downloading {target_path.stem} (MB)"
            total_mb = max(1, math.ceil(size / _MEGABYTE))
            progress(task, 0, total_mb)
            with path.open("ab") as file:
                for block in response.iter_bytes():
                    file.write(block)
                    progress(task, min(file.tell() // _MEGABYTE, total_mb - 1), total_mb)
            progress(task, total_mb, total_mb)
        return path

    @contextmanager
    def _open_response(self, url_path: str, offset: int = 0) -> Iterator[httpx.Response]:
        """Yield a streamed response with status 200; with an `offset`, also 206 or 416."""
        try:
            with closing(self._follow_redirects(self.base_url.join(url_path), offset)) as response:
                if response.status_code not in ((200, 206, 416) if offset else (200,)):
                    raise self._build_status_error(response, url_path)
                yield response
        except httpx.ConnectError as error:  # its text comes from the OS, and contains no URL
            raise RetryableError(f"no connection: {error}") from None
        except httpx.ReadTimeout:
            raise RequestTimeoutError("ReadTimeout") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RetryableError(type(error).__name__) from None

    def _follow_redirects(self, url: httpx.URL, offset: int) -> httpx.Response:
        """Return the final response. httpx's redirects would forward the key to the data host."""
        for _ in range(_MAX_REDIRECTS + 1):
            # The API lists its files as http://. Only a loopback API may remain unencrypted.
            is_local = self.base_url.scheme == "http" and is_loopback(url.host)
            if url.scheme == "http" and not is_local:
                url = url.copy_with(scheme="https")
            headers = {"range": f"bytes={offset}-"} if offset else {}
            if self._is_api_url(url):
                headers["api-key"] = self._api_key
            request = self._session.build_request("GET", url, headers=headers)
            response = self._session.send(request, stream=True)
            if response.next_request is None:
                return response
            response.close()
            url = response.next_request.url
        raise RetryableError("too many redirects")

    def _is_api_url(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) == (self.base_url.scheme, self.base_url.netloc)

    def _build_status_error(self, response: httpx.Response, url_path: str) -> Exception:
        status, host = response.status_code, self.base_url.host
        header = response.headers.get("retry-after", "")
        retry_after = float(header) if header.isdecimal() else 0
        if status == 429:
            return RateLimitError("HTTP 429, too many requests", retry_after)
        if status == 504:
            return RequestTimeoutError("HTTP 504", retry_after)
        # The data host rejects expired tokens, and sometimes valid ones. A retry gets a new token.
        if status >= 500 or status == 408 or not self._is_api_url(response.url):
            return RetryableError(f"HTTP {status}", retry_after)
        if status in (401, 403):
            return InputError(
                f"{host} rejected the API key (HTTP {status}). Set TNG_API_KEY to the key on your "
                "profile page at www.tng-project.org."
            )
        return RejectedRequestError(f"{host} does not serve {url_path} (HTTP {status}).")


@contextmanager
def open_client(settings: FetchSettings, api_key: str, progress: Progress) -> Iterator[Client]:
    """Yield a Client that authenticates with `api_key`, and reports to `progress`."""
    api_key = api_key.strip()
    if not api_key or not (api_key.isascii() and api_key.isprintable()):
        raise InputError(
            "TNG_API_KEY is not set, or is not printable ASCII. Register at www.tng-project.org, "
            "and export TNG_API_KEY with the key on your profile page."
        )
    session = httpx.Client(
        timeout=httpx.Timeout(
            settings.read_timeout_seconds, connect=settings.connect_timeout_seconds
        ),
        headers={"accept-encoding": "identity"},  # so that byte ranges refer to the file itself
        trust_env=settings.api_url.startswith("https"),  # a proxy could read unencrypted HTTP
    )
    # httpx logs every URL at INFO, and httpcore logs every redirect at DEBUG.
    with session, suppress_logger("httpx"), suppress_logger("httpcore"):
        yield Client(session, settings, api_key, progress)


def _find_partial_file(target_path: Path) -> Path | None:
    """Return the partial download, which is named `<target_path>.<expected size>.part`."""
    return next(target_path.parent.glob(f"{target_path.name}.*.part"), None)


def _get_expected_size(partial_path: Path) -> int:
    """Return the final size of `partial_path` in bytes, or 0 if there was no Content-Length."""
    return int(partial_path.name.split(".")[-2])


def _get_resume_offset(target_path: Path) -> int:
    """Return the byte offset from which the download of `target_path` can resume."""
    path = _find_partial_file(target_path)
    return path.stat().st_size if path and _get_expected_size(path) else 0
