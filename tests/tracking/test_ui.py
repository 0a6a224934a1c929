"""The MLflow UI in a new browser profile, at the URL that `halo-rf ui` prints."""

import re
import shutil
from contextlib import ExitStack

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from halo_rf.figures.naming import format_bracketed
from tests.cli_helpers import HALO_RF, QUICK, SMALL, is_responding, start_background_process

pytestmark = pytest.mark.slow
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def page():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)
        page = chromium.new_page(viewport={"width": 1600, "height": 900})
        # MLflow's assistant would make the server probe this machine for language models.
        page.route(
            lambda url: not url.startswith("http://127.0.0.1:") or "/assistant/" in url,
            lambda route: route.abort(),
        )
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        yield page
        chromium.close()


def get_run_link(page, name):
    return page.get_by_role("grid").get_by_role("link", name=name, exact=True)


def get_cell(page, name, column):
    """Return `column` of the run `name`. The grid splits a row into two elements with one ID."""
    row = page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))
    return page.locator(f'[row-id="{row.first.get_attribute("row-id")}"] [col-id="{column}"]')


def expect_scores(page, name, scores):
    for column in "r2", "rmse_dex":
        cell = get_cell(page, name, f"metrics.`{column}`")
        expect(cell).to_be_in_viewport(ratio=1)
        assert float(cell.inner_text()) == pytest.approx(scores[column], abs=1e-3)
    expect(get_cell(page, name, "attributes.`Dataset`")).to_contain_text("mock (not real data)")
    assert get_run_link(page, name).evaluate("link => link.scrollWidth <= link.clientWidth")


@pytest.mark.parametrize("store", ["local", "server"])
def test_ui_shows_sweep_and_search_scores(cli, page, request, store):
    if store == "server":
        request.getfixturevalue("tracking_server")
    sweep_output = cli("train", "-m", *QUICK, "model.max_depth=2,5", "out=sweep")
    cli("efs", *SMALL, "model.n_estimators=8", "out=efs")
    subsets = pd.read_csv("efs/efs.csv")
    best_subsets = subsets.groupby("n_features").head(1).to_dict("records")
    run_names = [
        f"{format_bracketed(row['features'])} best of size {row['n_features']}"
        for row in best_subsets
    ]

    with ExitStack() as stack:
        if store == "local":
            ui_process = stack.enter_context(start_background_process(*HALO_RF, "ui", cwd="."))
        url = ui_process.stdout.readline().strip() if store == "local" else cli("ui").split()[0]
        page.goto(url)
        for job in pd.read_csv("sweep/sweep.csv").to_dict("records"):
            expect_scores(page, f"max_depth={job['model.max_depth']} (train)", job)
        search_name = "efs forest [1234567]"
        expect_scores(page, search_name, best_subsets[0])
        get_cell(page, search_name, "attributes.`Run Name`").get_by_role("button").click()
        for name, scores in zip(run_names, best_subsets, strict=True):
            expect_scores(page, name, scores)
        expect(page.get_by_text("Load more")).to_have_count(0)

        for name in run_names[:2]:
            row = page.get_by_role("row").filter(has=page.get_by_text(name, exact=True))
            row.get_by_role("checkbox").first.check()
        page.get_by_role("button", name="Compare", exact=True).click()
        expect(page.locator(".parcoords .axis-title").last).to_have_text("r2")

        page.get_by_text("Model training", exact=True).click()  # as the hint from `ui` says
        page.get_by_role("link", name="Models", exact=True).click()
        expect(page.get_by_role("link", name="forest [127]").first).to_be_visible()
        expect(page.get_by_text("Prompts", exact=True)).to_have_count(0)

        page.goto(url)
        search_box = page.get_by_placeholder(re.compile("metrics.rmse"))
        expect(search_box).to_have_value("tags.runner_up IS NULL")
        search_box.fill(re.search("^tags.sweep.*", sweep_output, re.MULTILINE)[0])
        search_box.press("Enter")
        expect(get_run_link(page, search_name)).to_have_count(0)
        expect(page.get_by_role("link", name=re.compile(r"\(train\)"))).to_have_count(2)

        page.get_by_role("button", name=re.compile("Scores|Views")).click()
        page.get_by_text("Every subset and trial").click()
        get_cell(page, search_name, "attributes.`Run Name`").get_by_role("button").click()
        runner_up = subsets[subsets.duplicated("n_features")].iloc[0]
        expect_scores(page, format_bracketed(runner_up["features"]), runner_up)

        get_run_link(page, search_name).click()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("efs.png", exact=True).click()
        page.wait_for_function("[...document.images].some(image => image.naturalWidth > 500)")

        page.goto(f"{url.partition('#')[0]}#/models/mock-paper-200m-sm1_sm2_sm7/versions/1")
        expect(page.get_by_text(re.compile("max_depth: 2.*sm1: the central", re.S))).to_be_visible()

        if store == "local":
            ui_process.terminate()
            ui_process.wait(timeout=60)
            assert not is_responding(url)
