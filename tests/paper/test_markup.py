"""Subset labels, and the Markdown and LaTeX output of tables."""

import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halo_rf.figures.naming import abbreviate_features, format_bracketed
from halo_rf.paper.tables import (
    TABLE_BUILDERS,
    PaperTable,
    escape_latex,
    escape_markdown,
    format_latex_table,
    format_markdown_table,
)

SPECIAL_TEXT = r"a_b & 50% $x^2$ #1 {y} ~ \input{z} | <b> [c] *d*"


@pytest.mark.parametrize(
    ("subset", "expected"),
    [
        ("sm1+sm2+sm7", "[127]"),
        ("sm1+sm2", "[12]"),
        ("sm12", "[sm12]"),
        ("sm1+sm2+sm12", "[1 2 12]"),
        ("sm1+sm2+sm3+sm5+total", "[1-3 5 total]"),
        ("richness", "[richness]"),
        ("sm1+gas mass+size", "[1, gas mass, size]"),
        ("sm1+2", "[sm1 2]"),
    ],
)
def test_format_bracketed_follows_paper_notation(subset, expected):
    assert format_bracketed(subset) == expected


@given(st.sets(st.integers(1, 20), min_size=1), st.sets(st.integers(1, 20), min_size=1))
def test_format_bracketed_is_injective(first_ranks, second_ranks):
    first_label, second_label = (
        format_bracketed([f"sm{rank}" for rank in sorted(ranks)])
        for ranks in (first_ranks, second_ranks)
    )
    assert (first_label == second_label) == (first_ranks == second_ranks)


def test_abbreviate_features_replaces_long_names_with_letters():
    assert abbreviate_features(["sm1+total"]) == ({"sm1+total": "[1 total]"}, "")
    labels, legend = abbreviate_features(["sm1+sm2+total_500kpc+median_radius", "total_500kpc"])
    assert list(labels.values()) == ["[1 2 a b]", "[b]"]
    assert legend == "a=median_radius, b=total_500kpc"


@given(st.text(SPECIAL_TEXT + "\n"))
def test_escape_markdown_preserves_text_and_column_count(text):
    assert re.sub(r"\\(.)", r"\1", escape_markdown(text)) == " ".join(text.split())
    row = format_markdown_table(PaperTable("", ["a", "b"], [[text, "x"]]), "T").splitlines()[-1]
    assert re.sub(r"\\.", "", row).count("|") == 3


def test_escape_latex_converts_symbols():
    expected = r"\textbackslash{}a\_b 7.5$\times$10$^{12}$ M$_\odot$"
    assert escape_latex(r"\a_b 7.5×10¹² M☉") == expected


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_tables_compile(make_sample, make_study, tmp_path):
    study = make_study(make_sample(100), feature_names=("sm1", "sm2", "sm7", "gap1_2"))
    tables = [build_table(study) for build_table in TABLE_BUILDERS.values()]
    tables.append(PaperTable(SPECIAL_TEXT, ["a", "b"], [["[1]", SPECIAL_TEXT], ["*", ""]]))
    body = "".join(format_latex_table(table, f"t{index}") for index, table in enumerate(tables))
    (tmp_path / "all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{graphicx}}\begin{{document}}{body}\end{{document}}",
        encoding="ascii",
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
