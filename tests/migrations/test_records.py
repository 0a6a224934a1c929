import pytest

from halo_rf.config import load_preset
from halo_rf.migrations.records import migrate_run_config
from halo_rf.models.estimators import parse_estimator, resolve_estimator
from halo_rf.samples.selections import parse_selection


@pytest.mark.parametrize(("stored_axis", "expected"), [(0, "x"), (2, "z"), ("y", "y")])
def test_migrate_run_config_converts_axis_index_to_letter(stored_axis, expected):
    config = {"selection": load_preset("selection", "survey", axis=stored_axis)}
    assert parse_selection(migrate_run_config(config, 2)[0]["selection"]).axis == expected


def test_migrate_run_config_adds_estimator_class_and_holdout_seed():
    stored_config = {
        "selection": {"name": "survey"},
        "features": {"ranks": [1]},
        "model": {"name": "forest", "n_estimators": 2, "max_depth": None},
        "tuned": None,
        "seed": 7,
    }
    config, provenance_changes = migrate_run_config(stored_config, 1)
    expected = resolve_estimator("forest", n_estimators=2, max_depth=None)
    assert parse_estimator(config["model"]) == expected
    assert config["selection"]["centres"] == "halos"
    assert provenance_changes == {"holdout_seed": 7}
