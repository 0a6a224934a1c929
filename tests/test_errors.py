import ast
import pickle
import re

import pytest

from halo_rf.errors import (
    InputError,
    Message,
    Placeholder,
    Setting,
    format_keyword,
    format_override,
    rename_settings,
)
from tests.cli_helpers import REPOSITORY


@pytest.mark.parametrize(
    ("setting", "override", "keyword"),
    [
        (Setting("selection.min_members", 12), "selection.min_members=12", "min_members=12"),
        (Setting("dataset.units.ra", "deg"), "dataset.units.ra=deg", "units={'ra': 'deg'}"),
        (Setting("dataset.columns.group"), "dataset.columns.group", "columns['group']"),
        (Setting("efs.always", ("sm1", "sm2")), "efs.always=[sm1,sm2]", "always=['sm1', 'sm2']"),
        (Setting("model", "forest"), "model=forest", "model='forest'"),
        (Setting("dataset.band", None), "dataset.band=null", "band=None"),
        (Setting("calibrate", True), "calibrate=true", "calibrate=True"),
        (Setting("survey.H0", 70), "survey.H0=70", "survey={'H0': 70}"),
        (Setting("tracking.dir", Placeholder("DIR")), "tracking.dir=DIR", "tracking_dir=DIR"),
    ],
)
def test_setting_is_formatted_for_each_interface(setting, override, keyword):
    assert (format_override(setting), format_keyword(setting)) == (override, keyword)


def test_user_text_that_resembles_setting_is_not_rewritten():
    path, count = "dataset.path=a.csv", 1234
    message = Message(t"{path!r} has {count:,} rows. Set {Setting('dataset.h', 0.7)}.")
    assert message.format(format_keyword) == "'dataset.path=a.csv' has 1,234 rows. Set h=0.7."


def test_nested_messages_keep_their_settings():
    hint = t"Set {Setting('dataset.h', 0.7)}."
    message = Message.join(" ", ["Invalid unit.", "", t"{InputError(hint)}"])
    assert message.format(format_keyword) == "Invalid unit. Set h=0.7."


def test_renaming_settings_changes_only_whole_prefixes():
    with pytest.raises(InputError) as error_info, rename_settings({"tune": "tuning"}):
        raise InputError(t"{Setting('tune.grid')} {Setting('tuned')}")
    assert str(error_info.value) == "tuning.grid tuned"


def test_error_preserves_settings_when_pickled():
    error = pickle.loads(pickle.dumps(InputError(t"Set {Setting('dataset.h', 0.7)}.")))
    assert error.message.settings == [Setting("dataset.h", 0.7)]


def test_errors_outside_cli_name_config_keys_only_through_setting():
    config_key = re.compile(r"\b(dataset|selection|efs|tune|survey|parallel)\.(?!py|csv|yaml)\w+")
    violations = []
    for path in (REPOSITORY / "halo_rf").rglob("*.py"):
        if "cli" in path.relative_to(REPOSITORY).parts:
            continue
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "InputError":
                for part in getattr(node.args[0], "values", node.args[:1]):
                    if isinstance(part, ast.Constant) and config_key.search(part.value):
                        violations.append(f"{path.name}:{part.lineno}")
    assert not violations
