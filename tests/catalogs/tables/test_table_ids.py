"""IDs are preserved exactly, and results do not depend on the order of rows."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halo_rf.errors import InputError

INTEGER_IDS = (
    st.integers(0, 2**64 + 5) | st.integers(2**53, 2**53 + 4) | st.integers(-(2**63), -(10**4))
)
TEXT_IDS = st.from_regex(r'0[0-9x]{1,3}|[0-9]E[0-9]|[Aaé][0-9 ,;"+.]{0,4}[0-9]', fullmatch=True)


def format_csv(records, header=("group", "stellar_mass")):
    text = io.StringIO()
    csv.writer(text).writerows([header, *records])
    return text.getvalue()


def read_ids(read_catalog, ids, **overrides):
    return read_catalog(format_csv((i, 10.5) for i in ids), **overrides).halos.id.tolist()


@given(st.lists(INTEGER_IDS.map(str) | TEXT_IDS, min_size=1, max_size=12))
def test_ids_preserve_text_and_order(read_catalog, ids):
    catalog = read_catalog(format_csv((i, 10.5) for i in ids))
    assert list(map(str, catalog.halos.id.tolist())) == list(dict.fromkeys(ids))
    assert list(map(str, catalog.halos.id[catalog.galaxies.halo_row].tolist())) == ids


@given(st.lists(INTEGER_IDS, min_size=1, max_size=8, unique=True), st.randoms())
def test_join_matches_groups_to_hosts(read_catalog, ids, random):
    hosts = [(i, 12 + k / 8) for k, i in enumerate(ids)] + [("memberless", 15.0)]
    random.shuffle(hosts)
    members = format_csv((i, 10.5) for i in ids)
    catalog = read_catalog(members, format_csv(hosts, ["group", "m"]), columns={"halo_mass": "m"})
    assert catalog.halos.log_mhalo.tolist() == [12 + k / 8 for k in range(len(ids))]


@given(
    st.lists(st.tuples(st.integers(-1, 4), st.sampled_from([-99, 9.5, 10, 11.25])), max_size=20),
    st.randoms(),
)
def test_catalog_is_independent_of_row_order_and_counts_all_rows(
    read_catalog, list_members, galaxies, random
):
    records = [
        (group, mass, 13 + group / 4, 9 + index / 100)
        for index, (group, mass) in enumerate([(0, 10.5), *galaxies])
    ]

    def summarize_catalog(records):
        text = format_csv(records, ["group", "stellar_mass", "m", "limit"])
        catalog = read_catalog(text, columns={"halo_mass": "m", "mass_limit": "limit"})
        assert len(catalog.galaxies) + sum(cut.removed for cut in catalog.cuts) == len(records)
        halos = sorted(
            zip(catalog.halos.id, catalog.halos.log_mhalo, catalog.halos.mass_limit, strict=True)
        )
        return list_members(catalog), halos, catalog.cuts

    assert summarize_catalog(sorted(records)) == summarize_catalog(
        random.sample(records, len(records))
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["40.0", "40", " 40 ", "4.000000000000000000e+01", "1e+05"], [40, 100000]),
        (["A1", "40.0", "40", "a1"], ["A1", "40", "a1"]),
        (["007", "7", "0x7"], ["007", "7", "0x7"]),
        (["1.1", "1.10", "1.0", "1"], ["1.1", "1.10", "1.0", "1"]),
        (["A 1", "A\N{NO-BREAK SPACE}1", "A1"], ["A 1", "A1"]),
        (["é1", "e\u03011", "é\u200b1", "\ufeffé1\u2009"], ["é1"]),
        (["12", "12\u200e", "\u00ad12"], [12]),
        (["#1", "#2"], ["#1", "#2"]),
        (["1234567890123456789.0", "1234567890123456789"], [1234567890123456789]),
        ([2**64 - 1, -1, 2**64 - 2], [2**64 - 1, 2**64 - 2]),
        ([0, -1, "", "-1.0", "nan", -99, -999, 99], [0, 99]),
        (["A", -1, "-1.0", " ", "None"], ["A"]),
    ],
)
def test_equivalent_id_formats_are_merged(read_catalog, cells, expected):
    assert read_ids(read_catalog, cells) == expected


@pytest.mark.parametrize("rounded_id", ["1.23457E+18", "1.2345678901234568e+18", f"{2.0**60:.1f}"])
def test_rounded_ids_are_rejected(read_catalog, rounded_id):
    with pytest.raises(InputError, match="lost their last digits"):
        read_ids(read_catalog, [1, rounded_id])


@pytest.mark.parametrize(("dtype", "min_inexact_id"), [("f4", 2**24), ("f8", 2**53)])
def test_float_ids_are_accepted_only_if_exact(read_catalog, tmp_path, dtype, min_inexact_id):
    def read_float_ids(*values):
        frame = pd.DataFrame({"group": np.array(values, dtype), "stellar_mass": 10.5})
        frame.to_parquet(tmp_path / "a.parquet")
        return read_catalog(tmp_path / "a.parquet").halos.id.tolist()

    assert read_float_ids(40, np.nan, -1, min_inexact_id - 1) == [40, min_inexact_id - 1]
    with pytest.raises(InputError, match="lost their last digits"):
        read_float_ids(40, min_inexact_id)


@pytest.mark.parametrize("sentinel_id", [0, "field"])
def test_dominant_sentinel_id_requires_ungrouped_setting(read_catalog, sentinel_id):
    ids = [sentinel_id] * 50 + [1, 1, 2]
    with pytest.raises(InputError, match=rf"dataset\.ungrouped=\[{sentinel_id}\]"):
        read_ids(read_catalog, ids)
    assert read_ids(read_catalog, ids, ungrouped=[sentinel_id]) == [1, 2]
    assert len(read_ids(read_catalog, ids, ungrouped=[])) == 3
