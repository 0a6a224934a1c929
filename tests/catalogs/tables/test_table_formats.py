"""One small catalogue, in every file format and in the text variants that spreadsheets save."""

import bz2
import gzip
import lzma
import re

import h5py
import numpy as np
import pytest
from astropy.io import fits, votable
from astropy.table import MaskedColumn, Table
from astropy.time import Time

from halo_rf.catalogs.tables import files
from halo_rf.errors import InputError, Setting

LONG_ID = 1234567890123456789  # LONG_ID + 1 rounds to the same double
CSV = f"""group,name,stellar_mass,halo_mass,is_central,p
40,NGC 1,10.75,13.25,1,0.9
40,NGC 2,11.125,13.25,0,0.7
40,NGC 3,,13.25,0,0.9
{LONG_ID},NGC 4,11.5,14.5,1,0.9
{LONG_ID + 1},NGC 5,10.5,12.5,1,0.9
{LONG_ID + 1},NGC 6,-99.0,12.5,0,0.9
{LONG_ID},NGC 7,9.25,14.5,0,0.8
{LONG_ID},NGC 8,9.5,14.5,0,0.1
-1,NGC 9,10.25,,0,0.9
"""
OVERRIDES = {"columns": {"halo_mass": "halo_mass", "central": "is_central"}, "min": {"p": 0.7}}


@pytest.fixture
def assert_expected_catalog(read_catalog, list_members):
    def assert_expected_catalog(source, **overrides):
        catalog = read_catalog(source, **OVERRIDES, **overrides)
        assert list_members(catalog) == {
            40: [10.75, 11.125],
            LONG_ID: [11.5, 9.25],
            LONG_ID + 1: [10.5],
        }
        assert catalog.halos.log_mhalo.tolist() == [13.25, 14.5, 12.5]
        assert [cut.removed for cut in catalog.cuts[-2:]] == [1, 2]
        return catalog

    return assert_expected_catalog


@pytest.fixture
def table():
    table = Table.read(CSV, format="ascii.csv")
    # A plausible mass under the mask detects a reader that ignores masks.
    mass = table["stellar_mass"]
    table["stellar_mass"] = MaskedColumn(mass.filled(10.0), mask=mass.mask)
    return table


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.csv", {}),
        ("a.tsv", {"format": "ascii.tab"}),
        ("a.txt", {"format": "ascii.commented_header"}),
        ("a.dat", {"format": "ascii.basic"}),
        ("a.ecsv", {}),
        ("a.ecsv", {"delimiter": ",", "serialize_method": "data_mask"}),
        ("a.tbl", {"format": "ascii.ipac"}),
        ("a.mrt", {"format": "ascii.mrt"}),
        ("a.tex", {}),
        ("a.rdb", {}),
        ("a.txt", {"format": "ascii.fixed_width"}),
        ("a.xml", {"format": "votable"}),
        ("a [1] é*.csv", {"format": "fits"}),
        ("a.fits", {}),
        ("a.fits.gz", {}),
        ("a.fits", {"serialize_method": "data_mask"}),
        ("a.parquet", {}),
        ("a.hdf5", {"path": "data/members", "serialize_meta": True}),
    ],
)
def test_astropy_formats_yield_same_catalog(
    assert_expected_catalog, table, tmp_path, name, options
):
    table.write(tmp_path / name, **options)
    assert_expected_catalog(tmp_path / name)


@pytest.mark.parametrize("name", ["ascii.ipac", "ascii.mrt", "ascii.ecsv", "fits", "parquet"])
@pytest.mark.parametrize("ids", [[2**64 - 1, 2**64 - 2], ["007", "7"]])
def test_formats_preserve_uint64_and_zero_padded_ids(read_catalog, tmp_path, name, ids):
    Table({"group": ids, "stellar_mass": [10.5, 9.5]}).write(tmp_path / "a", format=name)
    assert read_catalog(tmp_path / "a").halos.id.tolist() == ids


def test_cut_includes_float32_value_equal_to_bound(assert_expected_catalog, table, tmp_path):
    table["p"] = table["p"].astype("f4")
    table.write(tmp_path / "a.fits")
    assert_expected_catalog(tmp_path / "a.fits")


def test_parquet_reads_categorical_ids(assert_expected_catalog, table, tmp_path):
    frame = table.to_pandas().astype({"group": str, "is_central": bool})
    frame.astype({"group": "category"}).to_parquet(tmp_path / "a.pq", row_group_size=4)
    assert_expected_catalog(tmp_path / "a.pq")


def test_hdf5_reads_selected_group_of_columns(assert_expected_catalog, table, tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["Header/redshift"] = 0.1
        for name in ("stellar_mass", "halo_mass", "is_central", "p"):
            file[f"Galaxies/{name}"] = np.ma.filled(table[name].astype(">f8"), np.nan)
        file["Galaxies/group"] = np.array(table["group"]).astype("S24")
    assert_expected_catalog(path)
    with h5py.File(path, "a") as file:
        file["Halos/group"] = [1, 2]
    with pytest.raises(InputError, match=r"/Galaxies, /Halos.*dataset\.part="):
        assert_expected_catalog(path)
    assert_expected_catalog(path, part="Galaxies")


def test_fits_reads_members_and_hosts_from_two_extensions(read_catalog, table, tmp_path):
    hosts = Table({"GROUP": [40], "M": [13.5], "POS": [[1, 2, 3]]}, meta={"EXTNAME": "HOSTS"})
    path = tmp_path / "a.fits"
    fits.HDUList([fits.PrimaryHDU(), *map(fits.table_to_hdu, [table, hosts])]).writeto(path)
    parts = {"part": 1, "hosts_part": "hosts"}
    assert read_catalog(path, path, columns={"halo_mass": "m"}, **parts).halos.log_mhalo[0] == 13.5
    with pytest.raises(InputError, match=r"1, HOSTS.*dataset\.hosts_part="):
        read_catalog(path, path, part=1)
    with pytest.raises(InputError, match=r"one of them: POS\[0\] to POS\[2\]"):
        read_catalog(path, path, columns={"halo_mass": "pos"}, **parts)


def use_decimal_commas(text):
    return text.replace(",", ";").replace(".", ",")


def map_lines(transform):
    return lambda text: "".join(f"{transform(line)}\n" for line in text.splitlines())


def align_cells(line):
    return "".join(f"{cell.replace(' ', '') or 'nan':>22}" for cell in line.split(","))


def insert_after_header(lines):
    return lambda text: text.replace("\n", f"\n{lines}\n", 1)


TEXT_VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": use_decimal_commas,
    "tabs and decimal commas": lambda text: use_decimal_commas(text).replace(";", "\t"),
    "quoted decimal commas": map_lines(
        lambda line: '"' + use_decimal_commas(line).replace(";", '","') + '"'
    ),
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: "Title\r\r" + text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,,,,\n  \n"),
    "title": lambda text: "Group catalogue, with stellar_mass by group\n\n" + text,
    "padded title": lambda text: "Group,,,,,\nMade in 2024,,,,,\n,,,,,\n" + text,
    "BOM, title, CRLF and decimal commas": lambda text: (
        "\ufeffMy groups;;\r\n\r\n" + use_decimal_commas(text).replace("\n", "\r\n")
    ),
    "comments": lambda text: "# group stellar_mass halo_mass is_central p\n" + text + "# end\n",
    "commented-out row": insert_after_header("#40,NGC 0,12.0,13.25,0,0.9"),
    "invalid UTF-8 in comment": lambda text: (text + "# é\n").encode("cp1252"),
    "commented header": lambda text: "# " + text,
    "units and separator line": insert_after_header(",,[Msun],[Msun],,\n---,---,---,---,---,---"),
    "uppercase": str.upper,
    "spaces after commas": lambda text: text.replace(",", ", "),
    "trailing commas": map_lines(lambda line: line + "," * line[-1].isdigit()),
    "index column": map_lines(lambda line: "7" * line[-1].isdigit() + "," + line),
    "aligned": lambda text: "# group members\n#" + map_lines(align_cells)(text),
    "bars": lambda text: text.replace(",", "|"),
    "multiline cell": lambda text: text.replace("NGC 2", '"two\nlines, ""quoted"""'),
    "Fortran exponents": lambda text: text.replace("10.75", "1.075D+01"),
    "borders": map_lines(lambda line: f"| {line.replace(',', ' | ')} |"),
    "typeset minus": lambda text: text.replace("-", "\N{MINUS SIGN}"),
    "TRUE and FALSE": lambda text: text.replace(",1,", ",TRUE,").replace(",0,", ",FALSE,"),
    "spreadsheet errors": lambda text: text.replace(",,", ",#N/A,"),
    "40.0 and 40": lambda text: text.replace("40,", "40.0,", 1),
    "invalid UTF-8 in unused column": lambda text: text.replace("NGC", "é").encode("cp1252"),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_yield_same_catalog(assert_expected_catalog, variant):
    assert_expected_catalog(TEXT_VARIANTS[variant](CSV))


@pytest.mark.parametrize(("name", "module"), [("a.csv.gz", gzip), ("a.bz2", bz2), ("a.csv", lzma)])
def test_compressed_text_yields_same_catalog(assert_expected_catalog, tmp_path, name, module):
    (tmp_path / name).write_bytes(module.compress(CSV.encode()))
    assert_expected_catalog(tmp_path / name)


def test_utf16_requires_encoding_setting(assert_expected_catalog):
    with pytest.raises(InputError, match=r"dataset\.encoding="):
        assert_expected_catalog(CSV.encode("utf-16"))
    assert_expected_catalog(CSV.encode("utf-16"), encoding="utf-16")


def test_ambiguous_comma_requires_decimal_comma_setting(read_catalog, list_members):
    text = "group\tstellar_mass\n1\t10,125\n"
    with pytest.raises(InputError, match=r"'10,125' in data row 1.*dataset\.decimal_comma=true"):
        read_catalog(text)
    assert list_members(read_catalog(text, decimal_comma=True)) == {1: [10.125]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("group,stellar_mass\n", "no rows"),
        ("group,stellar_mass", "no rows"),
        ("group,stellar_mass\n1,10.5\n1,10,5\n", "this row has 3: '1,10,5'"),
        ("# group z stellar_mass\n1 0.1 10.5\n1  9.5\n", "this row has 2"),
        ("group,stellar_mass\n1,10.5\n1,<9.5\n", "'<9.5' in data row 2"),
        ("group;stellar_mass\n1;10,5\n1;9,5\n1;1.234\n", "'1.234' in data row 3"),
        ('group,stellar_mass,note\n1,10.5,"open\n1,9.5,b\n', "quote before 'open' that is not"),
        ('group,note,stellar_mass\n1,"a,10.5\n1,"b,9.5\n', "quote before 'a,10.5' that is not"),
        (b"group,stellar_mass\n\xe9,10.5\n", "dataset.encoding="),
        (b"PK\x03\x04", "Save the table as CSV"),
        (b"PAR1 truncated", "cannot be read as a table"),
        (b"\x89HDF\r\n\x1a\n truncated", "cannot be read as a table"),
        (b"SIMPLE  =                    T truncated", "cannot be read as a table"),
    ],
)
def test_malformed_files_are_rejected(read_catalog, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_catalog(content)


def test_missing_file_error_names_setting(read_catalog, tmp_path):
    with pytest.raises(InputError, match=r"does not exist\. Set dataset\.hosts"):
        read_catalog(CSV, tmp_path / "absent.csv")
    with pytest.raises(InputError, match=r"is not a file\. Set dataset\.path"):
        read_catalog(tmp_path)


EXPECTED_MEMBERS = {1: [11.25, 10.5], 2: [10.75]}
HEADERLESS_TEXT = "  1 11.25\n  1 10.50\n  2 10.75\n"
POSITIONAL_COLUMNS = {"columns": {"group": "col1", "stellar_mass": "col2"}}
README = """Byte-by-byte Description of file: table1.dat
--------------------------------------------
   Bytes Format Units   Label        Explanations
--------------------------------------------
   1-  3  I3    ---     group        Number
   5-  9  F5.2  [Msun]  stellar_mass Mass
--------------------------------------------
"""


@pytest.fixture
def minimal_table():
    return Table({"group": [1, 1, 2], "stellar_mass": [11.25, 10.5, 10.75]})


@pytest.mark.parametrize(
    "text", [HEADERLESS_TEXT, "# comment\n" + HEADERLESS_TEXT, "1,11.25\n1,10.5\n2,10.75\n"]
)
def test_headerless_text_has_positional_names(read_catalog, list_members, text):
    assert list_members(read_catalog(text, **POSITIONAL_COLUMNS)) == EXPECTED_MEMBERS
    with pytest.raises(InputError, match="There is no column 1"):
        read_catalog(text, columns={"group": "1", "stellar_mass": "11.25"})


def test_explicit_format_rejects_numeric_header(read_catalog, list_members):
    columns = {"group": "1", "stellar_mass": "11.25"}
    with pytest.raises(InputError, match=r"dataset\.format=ascii\.no_header"):
        read_catalog(HEADERLESS_TEXT, format="ascii.basic", columns=columns)
    assert (
        list_members(read_catalog(HEADERLESS_TEXT, format="ascii.no_header", **POSITIONAL_COLUMNS))
        == EXPECTED_MEMBERS
    )


def test_cds_file_uses_readme(read_catalog, list_members, tmp_path):
    (tmp_path / "table1.dat.gz").write_bytes(gzip.compress(HEADERLESS_TEXT.encode()))
    (tmp_path / "ReadMe").write_text(README)
    assert list_members(read_catalog(tmp_path / "table1.dat.gz")) == EXPECTED_MEMBERS
    options = {"readme": str((tmp_path / "ReadMe").rename(tmp_path / "notes"))}
    catalog = read_catalog(tmp_path / "table1.dat.gz", format="ascii.cds", read_options=options)
    assert list_members(catalog) == EXPECTED_MEMBERS


def test_format_and_read_options_are_passed_to_astropy(read_catalog, list_members):
    sextractor = "#   1 GROUP  Number\n#   2 STELLAR_MASS  Mass\n" + HEADERLESS_TEXT
    assert list_members(read_catalog(sextractor)) == EXPECTED_MEMBERS
    options = {"names": ["group", "stellar_mass"], "col_starts": [0, 1]}
    catalog = read_catalog(
        "111.25\n110.50\n210.75\n", format="ascii.fixed_width_no_header", read_options=options
    )
    assert list_members(catalog) == EXPECTED_MEMBERS


@pytest.mark.filterwarnings("ignore:.*W03")
def test_part_selects_table_in_votable_and_vizier_export(
    read_catalog, list_members, minimal_table, tmp_path
):
    document = votable.from_table(minimal_table, "members")
    hosts = Table({"group": [2, 1], "log(M)": [12.5, 13.5]})
    document.resources[0].tables.append(votable.from_table(hosts, "groups").get_first_table())
    document.to_xml(str(tmp_path / "a.vot"))
    (tmp_path / "a.tsv").write_text(
        "#Title: groups\n#Table\tgroups:\n#Column\tgroup\t(I3)\tNumber\n"
        "group\tlog(M)\n \t[Msun]\n---\t---\n2\t12.5\n1\t13.5\n\n"
        "#Table\tmembers:\ngroup\tstellar_mass\n \t \n---\t---\n1\t11.25\n1\t10.5\n2\t10.75\n"
    )
    for path in (tmp_path / "a.vot", tmp_path / "a.tsv"):
        with pytest.raises(InputError, match=r"members.*dataset\.part="):
            read_catalog(path)
        catalog = read_catalog(
            path, path, part="members", hosts_part="groups", columns={"halo_mass": "log(M)"}
        )
        assert (list_members(catalog), catalog.halos.log_mhalo.tolist()) == (
            EXPECTED_MEMBERS,
            [13.5, 12.5],
        )


def test_index_selects_vector_element(read_catalog, list_members, tmp_path):
    Table({"group": [1, 1], "MAG": [[-19, -20], [-21, -22]]}).write(tmp_path / "a.fits")
    catalog = read_catalog(
        tmp_path / "a.fits", columns={"magnitude": "mag[1]"}, max={"MAG[0]": -20}
    )
    assert list_members(catalog) == {1: [-22]}


def test_numpy_files_require_named_columns(read_catalog, list_members, minimal_table, tmp_path):
    np.save(tmp_path / "records.npy", minimal_table.as_array())
    np.savez(
        tmp_path / "columns.npz",
        **{name: np.array(minimal_table[name]) for name in minimal_table.colnames},
    )
    np.save(tmp_path / "rows.npy", np.loadtxt(HEADERLESS_TEXT.splitlines()))
    for name in ("records.npy", "columns.npz"):
        assert list_members(read_catalog(tmp_path / name)) == EXPECTED_MEMBERS
    with pytest.raises(InputError, match="NumPy array whose columns have no names"):
        read_catalog(tmp_path / "rows.npy")


def test_file_unit_applies_and_must_match_declared_unit(
    read_catalog, read_with_hint, minimal_table, tmp_path
):
    path, linear_masses = tmp_path / "a.ecsv", minimal_table["stellar_mass"].data * 1e9
    minimal_table["stellar_mass"].unit = "1e9 Msun"
    minimal_table.write(path)
    declared_units = {"units": {"stellar_mass": "log_msun"}}
    assert np.allclose(
        10
        ** read_with_hint(
            "dataset.units.stellar_mass=null", path, **declared_units
        ).galaxies.log_mstar,
        linear_masses,
    )
    assert (
        read_with_hint("dataset.file_units=false", path, **declared_units).galaxies.log_mstar[0]
        == 11.25
    )
    minimal_table["stellar_mass"].unit = "Lsun"
    assert read_with_hint("dataset.file_units=false", minimal_table).galaxies.log_mstar[0] == 11.25
    minimal_table["stellar_mass"].unit = "Msun"  # as many files label logarithms
    assert read_catalog(minimal_table).galaxies.log_mstar[0] == 11.25
    minimal_table["stellar_mass"].unit = "1e9 Msun/h"
    assert np.allclose(
        10 ** read_with_hint("dataset.h=0.7", minimal_table).galaxies.log_mstar, linear_masses / 0.7
    )


def test_oversized_files_are_rejected(read_catalog, monkeypatch):
    monkeypatch.setattr(files, "_RATIO_EXEMPT_BYTES", 10**6)
    with pytest.raises(InputError, match="exceeds the size limit"):
        read_catalog(gzip.compress(b"group,stellar_mass\n" + b"1,10.5\n" * 10**6))
    monkeypatch.setattr(files, "_MAX_BYTES", 50)
    with pytest.raises(InputError, match="exceeds the size limit"):
        read_catalog(CSV)


def test_hdf5_reads_variable_length_string_ids(read_catalog, list_members, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group"], file["stellar_mass"] = ["é", "é", "b"], [11.25, 10.5, 10.75]
    assert list_members(read_catalog(tmp_path / "a.h5")) == {"é": [11.25, 10.5], "b": [10.75]}


def test_hosts_file_error_has_structured_setting(read_catalog, tmp_path):
    with pytest.raises(InputError) as error_info:
        read_catalog(CSV, tmp_path / "absent.csv")
    assert error_info.value.message.settings == [Setting("dataset.hosts")]


def test_astropy_object_column_is_rejected_only_if_named(read_catalog, list_members, minimal_table):
    minimal_table["epoch"] = Time([50_000] * 3, format="mjd")
    assert list_members(read_catalog(minimal_table)) == EXPECTED_MEMBERS
    with pytest.raises(InputError, match=r"epoch .* must have one number"):
        read_catalog(minimal_table, columns={"halo_mass": "epoch"})
