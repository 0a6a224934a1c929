import html
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import halo_rf
from halo_rf.catalogs.catalog import Cut, Origin
from halo_rf.catalogs.subfind.datasets import MassCuts
from halo_rf.config import load_preset
from halo_rf.errors import InputError
from halo_rf.models.estimators import resolve_estimator
from halo_rf.paper.published import list_deviations, load_published_values
from halo_rf.paper.report import FIGURES, Report, expand_parts
from halo_rf.samples.select import build_sample
from halo_rf.samples.selections import parse_selection

CACHED_RESULTS = ("search", "tuning", "holdout_predictions", "importances", "shallower_searches")
QUICK = ("dataset.scale=0.02", "model.n_estimators=4")
NUMBER = r"(−?\d+(?:\.\d+)?)"


def build_candidates(catalog, selection="paper", **settings):
    selection = parse_selection(load_preset("selection", selection, **settings))
    return build_sample(catalog, selection, below_cut=True)


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def relabel_as_published(sample, counts, partial=False, **changes):
    """Return the mock sample with the paper's box names and these halo `counts`."""
    origin = sample.about.origin
    boxes = tuple(
        box.model_copy(update={"name": box.name.removeprefix("mock_"), "partial": partial})
        for box in origin.boxes
    )
    published_origin = origin.model_copy(update={"is_mock": False, "boxes": boxes, **changes})
    return replace(
        sample.with_provenance(origin=published_origin), dataset=np.repeat([0, 1], counts)
    )


@pytest.fixture(scope="module")
def catalog():
    return halo_rf.load_catalog("mock", scale=0.03)


@pytest.fixture(scope="module")
def candidates(catalog):
    return build_candidates(catalog)


@pytest.fixture(scope="module")
def report(candidates, make_study):
    return Report(make_study(candidates))


@pytest.fixture(scope="module")
def page(report):
    return report.html({"Run": "abc123"})


def test_expand_parts_returns_paper_order():
    assert expand_parts(["fig2", "tables", "table1"]) == ["table1", "table2", "table3", "fig2"]
    assert expand_parts(["figures"]) == [f"fig{k}" for k in range(1, 10)]
    for parts in (["fig10"], []):
        with pytest.raises(InputError, match="Choose from all, tables"):
            expand_parts(parts)


@pytest.mark.parametrize(
    ("part", "expected"), [("table1", []), ("table2", ["tuning"]), ("table3", ["search"])]
)
def test_table_computes_only_required_results(candidates, make_study, part, expected):
    report = Report(make_study(candidates))
    report.build_parts([part])
    assert [name for name in CACHED_RESULTS if report.study.is_computed(name)] == expected
    assert list(report.tables) == [part] and not report.rendered_figures
    table = report.tables[part]
    assert "mock" in table.caption and "mock" in table.csv_frame["dataset"][0]


def test_table1_counts_selected_halos(catalog, report):
    expected = np.bincount(halo_rf.select_sample(catalog).dataset).tolist()
    assert report.table("table1")["n_halos"].tolist() == [*expected, 1235, 8413]


def test_table2_marks_tied_values(report):
    """No tree reaches depth 20 on this sample, so max_depth 20 and None give equal forests."""
    report.build_parts(["table2"])
    table = report.tables["table2"]
    assert table.csv_frame["max_depth_tied"][0] == "20 none"
    best_rows = {name: values for name, values, *_ in table.rows}
    assert best_rows["max_depth"] == "20, none (tied)" and "tied" not in best_rows["n_estimators"]


def test_table3_matches_search(catalog, report):
    table = report.table("table3")
    efs = halo_rf.search_subsets(halo_rf.select_sample(catalog), n_estimators=8).table
    for size, rows in table.groupby("n_features"):
        best_rows = efs[efs["n_features"] == size].head(4)
        assert rows["features"].tolist() == best_rows["features"].tolist()
        np.testing.assert_allclose(rows[["r2", "r2_err"]], best_rows[["r2", "r2_err"]], atol=1e-12)
    triple = table.set_index(["n_features", "rank"]).loc[3, 1]
    assert (triple["published_features"], triple["published_r2"]) == ("sm1+sm2+sm7", 0.944)


def test_default_forest_has_published_hyperparameters():
    assert (
        load_published_values().hyperparameters.items()
        <= resolve_estimator("forest").params.items()
    )


@pytest.mark.parametrize("name", ["tng100", "tng300"])
def test_dataset_presets_have_published_cuts(name):
    cuts = load_published_values().boxes[name].model_dump(include=set(MassCuts.model_fields))
    joined_boxes = [load_preset("dataset", dataset)["boxes"][name] for dataset in ("tng", "mock")]
    for box in (load_preset("dataset", name), *joined_boxes):
        assert cuts.items() <= box.items()


def test_figure7_reselects_halos_for_each_depth(make_study):
    catalog = halo_rf.load_catalog("mock", scale=0.01, boxes={"tng100": {"min_log_mhalo": 11.5}})
    study = make_study(build_candidates(catalog))
    counts = {depth: result.block_sizes.sum() for depth, result in study.shallower_searches.items()}
    assert counts == {k: len(halo_rf.select_sample(catalog, min_members=k)) for k in (5, 6)}
    assert counts[5] > counts[6] > len(study.sample)


def test_printed_values_reproduce_each_verdict(report, page):
    """The printed value, error and margin imply the printed outcome."""
    pattern = (
        rf"{NUMBER} ± {NUMBER}\. Margin {NUMBER}: holds (above|below) {NUMBER}, fails \w+ {NUMBER}"
    )
    blocks = re.findall(r'<div class="verdict" id="(\w+)">(.*?)</div>', page, re.DOTALL)
    table = report.verdicts().query("decides")
    assert len(blocks) == table["key"].nunique() == 8
    for key, block in blocks:
        text, outcomes = extract_text(block), set()
        rows = table.loc[table["key"] == key, ["value", "error", "margin"]].to_numpy()
        for exact_values, printed_values in zip(rows, re.findall(pattern, text), strict=True):
            sign = 1 if printed_values[3] == "above" else -1
            value, error, margin, accept_threshold, reject_threshold = (
                float(number.replace("−", "-"))
                for number in printed_values[:3] + printed_values[4:]
            )
            np.testing.assert_allclose([value, error, margin], exact_values, atol=0.06 * error)
            assert error > 0 and sign * (accept_threshold - margin) > 1.8 * error
            outcome = "holds" if sign * value > sign * accept_threshold else "too close to call"
            outcomes.add("fails" if sign * value < sign * reject_threshold else outcome)
        expected_outcome = min(outcomes, key=["fails", "too close to call", "holds"].index)
        assert text.startswith(f"{expected_outcome} on a mock, not real data")


def test_verdict_difference_matches_named_subsets(report):
    r2 = report.study.search.table.set_index("features")["r2"]
    rows = report.verdicts().query("quantity.str.startswith('R²')")
    full_depth_rows = rows[~rows["quantity"].str.contains("top [56]")]
    assert full_depth_rows["key"].nunique() == 6
    for quantity, value in full_depth_rows[["quantity", "value"]].to_numpy():
        subset, baseline = (
            "+".join(f"sm{k}" for k in ranks) for ranks in re.findall(r"\[(\d+)]", quantity)
        )
        assert value == pytest.approx(r2[subset] - r2[baseline])


def test_html_is_self_contained_and_defines_notation_first(report, page):
    assert not report.skip_reasons and page.count('src="data:image/png') == len(FIGURES)
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert {"r2", "rmse_dex", "holdout_r2", "tuned_r2"} <= set(report.get_metrics())
    introduction = extract_text(page[page.index("<body>") : page.index('id="notation"')])
    assert "results on a mock" in introduction and "abc123" in introduction
    assert f"complete above {report.study.sample.about.complete_above:.2f}" in introduction
    assert not re.search(r"\[\d|sm\d|R²|MDI|dex", introduction)


def test_unsupported_parts_are_omitted_with_reason(make_sample, make_study):
    markup = "<script>alert(1)</script>"
    cut = Cut(dataset="toy", objects="halos", reason=markup, removed=3, left=60)
    sample = make_sample(60, origin=Origin(name="toy", source=markup)).with_cuts([cut])
    report = Report(make_study(sample, "linear", feature_names=("sm1",), is_holdout_unseen=False))
    page = report.html({"Command": markup})
    assert {"table2", *(f"fig{k}" for k in range(2, 10))} <= set(report.skip_reasons)
    assert "the model is linear" in report.skip_reasons["fig4"]
    assert "holdout_r2" not in report.get_metrics()
    assert all(reason in extract_text(page) for reason in report.skip_reasons.values())
    assert page.count("&lt;script&gt;") == 3 and "<script" not in page
    assert "This is not the paper's sample" in page and "on a mock" not in page
    with pytest.raises(InputError, match="the model is linear"):
        report.figure("fig4")


def test_deviations_are_empty_only_for_published_sample(report):
    sample = report.study.sample
    assert "generated mock" in list_deviations(sample)[0]
    assert list_deviations(relabel_as_published(sample, [1235, 8413])) == []
    assert list_deviations(relabel_as_published(sample, [617, 8413])) == [
        "tng100 gives 617 halos, not 1,235."
    ]
    assert (
        "redshift 1.00"
        in list_deviations(relabel_as_published(sample, [1235, 8413], redshift=1.0))[0]
    )
    assert (
        "only a part of TNG100-1"
        in list_deviations(relabel_as_published(sample, [617, 8413], partial=True))[0]
    )


def test_command_writes_only_requested_parts(cli):
    cli("paper", *QUICK, "parts=[table3,fig4]", "out=o")
    actual_paths = {path.relative_to("o").as_posix() for path in Path("o").rglob("[!.]*.*")} - {
        ".halo-rf/files.json"
    }
    tables = {f"tables/table3.{kind}" for kind in ("csv", "md", "tex")}
    assert actual_paths == {
        *tables,
        "figures/fig4.pdf",
        "figures/fig4.png",
        "efs.csv",
        "sample.csv",
    }


@pytest.mark.slow
def test_holdout_figure_is_omitted_after_tuning_on_other_halos(cli):
    smooth = ("model=smooth", "features=central")
    cli("tune", *smooth, "dataset.scale=0.01", "tune.strategy=joint", "tune.n_trials=2", "out=t")
    text = cli("paper", *smooth, "dataset.scale=0.02", "tuned=t/best.yaml", "parts=[fig2]", "out=o")
    assert "Left out fig2" in text and not Path("o/figures").exists()


@pytest.mark.slow
def test_halo_table_and_other_target_are_rejected_with_efs_hint(cli):
    a, b = np.random.default_rng(0).normal(size=(2, 60))
    pd.DataFrame({"a": a, "b": b, "log_mhalo": 13 + a}).to_csv("halos.csv", index=False)
    halos = ("dataset=halos", "dataset.path=halos.csv", "features.columns=[a,b]")
    other_target = (*QUICK[:1], "features=central", "target=concentration")
    for settings in (halos, other_target):
        assert "with efs" in cli.assert_input_error("paper", *settings, "out=o")
        assert not Path("o").exists()
        cli("efs", *settings, "model=linear", "efs.register=none")


@pytest.mark.slow
def test_excerpt_report_states_provenance_and_repeats(cli, excerpt_path):
    dataset = ("dataset=tng100", f"dataset.path={excerpt_path}")
    text = cli("paper", *dataset, "model.n_estimators=30", "tune.grid.n_estimators=[4]", "out=o")
    page = extract_text(Path("o/report.html").read_text(encoding="utf-8"))
    assert "partial catalogue" in page and "missing below 12.8" in page
    assert "TNG100-1" in page and "-50" not in page and text.split()[-1] in page
    assert text.count("Margin") == 10
    faint_rows = pd.read_csv("o/verdicts.csv").query("key == 'faint_members_add_more'")
    aperture_correlation, member_correlation = faint_rows["value"]
    assert (
        0.35 < aperture_correlation < 0.65
        and member_correlation > 0.75
        and faint_rows["decides"].tolist() == [True, False]
    )

    rerun_command = re.search(r"halo-rf (paper rerun=[0-9a-f]{32})", page)[1]
    cli(*rerun_command.split(), "stamp=false", "out=rerun")
    assert Path("rerun/verdicts.csv").read_bytes() == Path("o/verdicts.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_html_fits_narrow_viewport_and_printed_page(page):
    from playwright.sync_api import sync_playwright

    count_overflowing = """tags => [...document.querySelectorAll(tags)]
        .filter(element => element.getBoundingClientRect().right > innerWidth + 1).length"""
    offline_flags = ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=offline_flags
        )
        browser_page = browser.new_page(viewport={"width": 380, "height": 700})
        browser_page.set_content(page)
        dots_per_pixel = browser_page.evaluate(
            "[...document.images].map(i => i.naturalWidth / i.width)"
        )
        assert max(dots_per_pixel) < 200 / 90  # no smaller than on paper
        assert browser_page.evaluate("document.documentElement.scrollWidth") == 380
        browser_page.emulate_media(media="print")
        browser_page.set_viewport_size({"width": 640, "height": 900})  # A4, within margins of 2 cm
        assert browser_page.evaluate(count_overflowing, "td, th, img") == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", ["tiny", "survey", "extras", "pruned", "magnitudes", "smooth"])
def test_report_supports_other_samples_and_settings(
    catalog, candidates, make_sample, make_study, case
):
    study = {
        "tiny": lambda: make_study(make_sample(20)),
        "survey": lambda: make_study(
            build_candidates(catalog, "survey", mass_limit=[9.5, 10.5]), min_members=1
        ),
        "extras": lambda: make_study(
            candidates, feature_names=("sm1", "sm2", "sm9", "total"), min_members=9
        ),
        "pruned": lambda: make_study(candidates, search={"max_size": 3, "always": ["sm1"]}),
        "magnitudes": lambda: make_study(
            make_sample(200, origin=Origin(name="t", magnitudes=True))
        ),
        "smooth": lambda: make_study(candidates, "smooth"),
    }[case]()
    report = Report(study)
    assert "nan" not in extract_text(report.html()).split()
    expected_skipped = {"extras": {"fig7"}, "pruned": {"shapley"}, "smooth": {"fig4"}}
    assert set(report.skip_reasons) == expected_skipped.get(case, set())
