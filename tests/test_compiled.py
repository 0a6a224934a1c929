import runpy

import numba
import pytest

SOURCE = """
from halo_rf.compiled import compile_cached

@compile_cached()
def double_value(x):
    return 2 * x
"""


@pytest.mark.parametrize("is_fallback_writable", [True, False])
def test_compile_cached_tolerates_unwritable_numba_cache(
    tmp_path, monkeypatch, is_fallback_writable
):
    # Permissions do not apply to root, but a file at a directory's path prevents writing.
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    cache_directory = tmp_path / "cache" if is_fallback_writable else tmp_path / "home" / "cache"
    monkeypatch.setenv("HALO_RF_CACHE", str(cache_directory))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "doubling.py").write_text(SOURCE)

    assert runpy.run_path(str(tmp_path / "doubling.py"))["double_value"](21) == 42
    assert bool(list(tmp_path.rglob("*.nbi"))) == is_fallback_writable
    assert numba.config.CACHE_DIR == ""
