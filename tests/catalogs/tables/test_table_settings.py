import re

import pytest

from halo_rf.catalogs.tables.settings import TableSettings
from halo_rf.config import load_preset
from halo_rf.errors import InputError


def parse_settings(**overrides):
    return TableSettings.parse(
        load_preset("dataset", "table", **{"path": "a.csv"} | overrides), "dataset"
    )


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("halo_mass", "M200c", "200c"),
        ("halo_mass", "M_200,mean", "200m"),
        ("halo_mass", "Mvir", "vir"),
        ("membership", "R200c", "r200c"),
        ("membership", "FoF", "fof"),
        ("stellar_mass", "Total", "total"),
        ("stellar_mass", "K", "K"),
        ("stellar_mass", "r", "r"),
        ("stellar_mass", "Ks", "Ks"),
        ("stellar_mass", "ks", "Ks"),
    ],
)
def test_definitions_are_normalized(key, text, expected):
    assert getattr(parse_settings(definitions={key: text}).definitions, key) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"path": None}, "dataset.path=FILE"),
        ({"name": "Mock2"}, "dataset.name=Mock2"),
        ({"name": "a-b"}, "dataset.name=a-b"),
        ({"definitions": {"halo_mass": "180b"}}, "dataset.definitions.halo_mass=180b"),
        ({"units": {"halo_mass": "kpc"}}, "dataset.units.halo_mass=kpc"),
        ({"h": 70}, "dataset.h=70"),
        ({"mass_limit": 1e9}, "log10 of a stellar mass"),
        ({"mass_limit": 9, "columns": {"mass_limit": "limit"}}, "not both"),
        ({"min_log_mhalo": 13}, "dataset.columns.halo_mass"),
        ({"columns": {"stellar_mass": "m", "magnitude": "r"}}, "one column"),
        ({"columns": {"central_mass": "m"}}, "dataset.hosts=FILE"),
        ({"columns": {"central": "c", "central_mass": "m"}}, "mutually exclusive"),
        ({"columns": {"central_id": "c"}}, "dataset.columns.galaxy"),
        ({"min": {"p": "high"}}, "dataset.min.p=high"),
        ({"encoding": "klingon"}, "dataset.encoding=klingon"),
    ],
)
def test_invalid_settings_raise_input_error(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_settings(**overrides)
