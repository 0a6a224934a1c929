import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pandas as pd
import pytest
from sklearn.svm import SVR

from halo_rf.search import checkpoints
from halo_rf.search.efs import SearchSettings, search_subsets
from tests.search.factories import make_forest, make_halos, make_linear

FOREST = make_forest(n_estimators=5)


def assert_identical_tables(actual, expected):
    pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True)


def run_interrupted_search(x, y, checkpoint_directory, estimator=FOREST):
    """Start a search, and raise `KeyboardInterrupt` in it once its progress exceeds 50%."""

    def raise_interrupt(task, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search_subsets(
            x, y, estimator, checkpoint_directory=checkpoint_directory, progress=raise_interrupt
        )


@pytest.mark.parametrize("estimator", [FOREST, make_linear(), SVR()])
def test_resumed_search_matches_uninterrupted_search(tmp_path, estimator):
    x, y = make_halos()
    run_interrupted_search(x, y, tmp_path, estimator)
    result = search_subsets(x, y, estimator, checkpoint_directory=tmp_path)
    assert result.resumed_batch_count > 0 and result.get_out_of_fold_predictions("sm1") is None
    assert_identical_tables(result, search_subsets(x, y, estimator))
    assert not list(tmp_path.iterdir())


def test_checkpoints_are_ignored_when_inputs_differ(tmp_path):
    x, y = make_halos()
    run_interrupted_search(x, y, tmp_path)
    run_search = partial(search_subsets, checkpoint_directory=tmp_path)
    results = [
        run_search(x, y[::-1], FOREST),
        run_search(x + 1, y, FOREST),
        run_search(x, y, make_forest(n_estimators=4)),
        run_search(x, y, FOREST, seed=1),
        run_search(x, y, FOREST, settings=SearchSettings(max_size=2)),
        run_search(x, y, FOREST, settings=SearchSettings(resume=False)),
    ]
    assert not any(result.resumed_batch_count for result in results)
    assert run_search(x, y, FOREST).resumed_batch_count


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"", lambda data: data[:500], lambda data: data[:500] + bytes(50) + data[550:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_corrupt_checkpoint_is_recomputed(tmp_path, corrupt_bytes):
    x, y = make_halos()
    run_interrupted_search(x, y, tmp_path)
    path = next(tmp_path.glob("*/*.npz"))
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    result = search_subsets(x, y, FOREST, checkpoint_directory=tmp_path)
    assert result.resumed_batch_count == 1
    assert_identical_tables(result, search_subsets(x, y, FOREST))


def test_search_subsets_tolerates_unwritable_checkpoint_directory(tmp_path):
    (tmp_path / "file").touch()
    assert (
        len(search_subsets(*make_halos(), FOREST, checkpoint_directory=tmp_path / "file").table)
        == 15
    )


def test_concurrent_searches_can_share_checkpoint_directory(tmp_path):
    x, y = make_halos()
    with ThreadPoolExecutor(3) as pool:
        futures = [
            pool.submit(search_subsets, x, y, FOREST, checkpoint_directory=tmp_path)
            for _ in range(9)
        ]
    for future in futures:
        assert_identical_tables(future.result(), futures[0].result())


def test_checkpoints_are_invalidated_by_package_source_change(tmp_path, monkeypatch):
    x, y = make_halos()
    run_interrupted_search(x, y, tmp_path)
    monkeypatch.setattr(checkpoints, "compute_code_digest", lambda *paths: "edited")
    assert not search_subsets(x, y, FOREST, checkpoint_directory=tmp_path).resumed_batch_count


def test_checkpoints_are_invalidated_by_estimator_source_change(tmp_path, monkeypatch):
    source_path, checkpoint_directory = tmp_path / "edited_model.py", tmp_path / "checkpoints"
    source_path.write_text("from sklearn.linear_model import Ridge\nclass Custom(Ridge): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    estimator, (x, y) = importlib.import_module("edited_model").Custom(), make_halos()
    run_interrupted_search(x, y, checkpoint_directory, estimator)
    assert search_subsets(
        x, y, estimator, checkpoint_directory=checkpoint_directory
    ).resumed_batch_count
    run_interrupted_search(x, y, checkpoint_directory, estimator)
    source_path.write_text(source_path.read_text().replace("Ridge", "Lasso"))
    assert not search_subsets(
        x, y, estimator, checkpoint_directory=checkpoint_directory
    ).resumed_batch_count
