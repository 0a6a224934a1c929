"""`halo-rf ui`: serve the MLflow UI for the project's store, on loopback only."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import Annotated, Any

import httpx
from pydantic import Field

from halo_rf.cli.commands.common import CommonConfig
from halo_rf.cli.context import CommandResult, Context
from halo_rf.errors import InputError
from halo_rf.migrations.stores import ARTIFACT_ROOT
from halo_rf.tracking.store import Store, build_runs_url, configure_mlflow, open_store

_HOST = "127.0.0.1"
_DEFAULT_PORT = 5000
_POLL_INTERVAL_SECONDS = 0.2
# MLflow stores this preference in the browser, so a URL cannot set it.
_HINT = 'In a new browser, if the sidebar shows GenAI, click "Model training" at its top once.'


class Config(CommonConfig):
    """The schema of `conf/ui.yaml`."""

    port: Annotated[int, Field(ge=1, le=65535)] | None


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Serve the UI until interrupted. For an HTTP tracking server, return the URL of its UI."""
    config = Config.parse(values)
    tracking = config.tracking
    with open_store(tracking) as store:
        experiment_id = store.get_or_create_experiment(tracking.experiment, for_new_runs=False)
    if store.uri.startswith(("http://", "https://")):
        return CommandResult(f"{build_runs_url(store.uri, experiment_id)}\n{_HINT}")
    with configure_mlflow(), _start_server(store, _find_free_port(config.port)) as (url, server):
        print(f"{build_runs_url(url, experiment_id)}\n{_HINT}\nPress Ctrl-C to stop.", flush=True)
        server.wait()
    return CommandResult("The UI has stopped.")


@contextmanager
def _start_server(store: Store, port: int) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Yield the server's URL and process once it is healthy, and terminate it on exit."""
    url = f"http://{_HOST}:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)]
    command += ["--workers", "1", "--no-serve-artifacts"]
    if store.database:
        command += ["--default-artifact-root", ARTIFACT_ROOT]
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": store.uri,  # command-line arguments are visible to other users
        # halo-rf uses neither service, and the job runner needs 3 GB of memory.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    with (
        TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_healthy(url):
                if server.poll() is not None:
                    log.seek(0)
                    raise InputError(f"The MLflow UI did not start: {log.read()[-500:].strip()}")
                time.sleep(_POLL_INTERVAL_SECONDS)
            yield url, server
        finally:
            server.terminate()


def _find_free_port(requested_port: int | None) -> int:
    """Return `requested_port` if it is free. For None, return the default or an ephemeral port."""
    for port in [requested_port] if requested_port else [_DEFAULT_PORT, 0]:
        with suppress(OSError), socket.create_server((_HOST, port)) as listener:
            return int(listener.getsockname()[1])
    raise InputError(f"Port {requested_port} is in use. Set port=N to another, or omit it.")


def _is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
