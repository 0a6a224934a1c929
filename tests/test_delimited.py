import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from halo_rf.delimited import write_csv

TEXT = st.text(st.sampled_from('ab,"é 1\n=-'), max_size=6).map("g{}".format)


@given(st.lists(st.tuples(TEXT, st.floats(allow_nan=False), st.integers(0, 2**63 - 1)), min_size=1))
def test_write_csv_round_trips_values(tmp_path_factory, records):
    expected = pd.DataFrame(records, columns=["id", "value", "integer"])
    path = write_csv(expected, tmp_path_factory.getbasetemp() / "round_trip.csv")
    actual = pd.read_csv(path, converters={"value": float})
    assert actual.to_dict("list") == expected.to_dict("list")


def test_write_csv_escapes_formulas(tmp_path):
    path = write_csv(pd.DataFrame({"id": ["=1+1", "@a", "-12", "+a", "a=b"]}), tmp_path / "t.csv")
    assert path.read_text().split() == ["id", "'=1+1", "'@a", "-12", "'+a", "a=b"]


def test_write_csv_preserves_order_of_large_table(tmp_path):
    frame = pd.DataFrame({"n": range(70_000)})
    pd.testing.assert_frame_equal(pd.read_csv(write_csv(frame, tmp_path / "t.csv")), frame)


def test_write_csv_quotes_and_escapes_column_names(tmp_path):
    column_names = ["log(M*)", "a,b", 'say "x"', "=1+1", "kind"]
    frame = pd.DataFrame([[1, 2, 3, 4, "=A1"]], columns=column_names).astype({"kind": "category"})
    actual = pd.read_csv(write_csv(frame, tmp_path / "t.csv"))
    assert list(actual) == [*column_names[:3], "'=1+1", "kind"]
    assert actual.iloc[0].tolist() == [1, 2, 3, 4, "'=A1"]


def test_write_csv_accepts_missing_values_and_duplicate_names(tmp_path):
    frame = pd.DataFrame({"x": [1.5, None], "text": [None, "b"], "category": ["c", None]})
    frame = frame.astype({"category": "category"}).set_axis(["x", "x", "y"], axis="columns")
    frame = pd.concat([frame, frame])  # Arrow-backed strings then have two chunks
    lines = write_csv(frame, tmp_path / "t.csv").read_text().split()
    assert lines == ["x,x,y", *["1.5,,c", ",b,"] * 2]
    assert write_csv(frame[:0], tmp_path / "t.csv").read_text() == "x,x,y\n"
