from contextlib import closing

import pytest

from tests.catalogs.download.fake_tng_server import FakeTngServer
from tests.subfind_files import generate_fields


@pytest.fixture
def server(tmp_path):
    with closing(FakeTngServer(tmp_path / "server", generate_fields(60, 900))) as server:
        yield server


@pytest.fixture
def root(tmp_path):
    return tmp_path / "données TNG"
