import pytest

from tests.subfind_files import generate_fields


@pytest.fixture
def fields():
    return generate_fields(120, 1500)


@pytest.fixture
def directory(tmp_path):
    """An output directory whose path has non-ASCII and glob characters."""
    return tmp_path / "données [1]" / "output"
