"""The report on a study: its tables, figures and verdicts, and the HTML page with all of them."""

from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from halo_rf.errors import InputError, Setting
from halo_rf.figures.naming import format_bracketed, format_value
from halo_rf.paper.published import list_deviations, load_published_values
from halo_rf.paper.study import Study, UnsupportedError
from halo_rf.paper.tables import (
    MISSING_CELL,
    TABLE_BUILDERS,
    PaperTable,
    build_table3,
    format_cell,
    format_latex_table,
    format_markdown_table,
    format_score,
)
from halo_rf.paper.verdicts import Verdict, build_verdict_table, evaluate_claims
from halo_rf.results import Figures, Tables
from halo_rf.samples.features import describe_feature
from halo_rf.search.folds import SCORE_NAMES, compute_holdout_metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from halo_rf.paper.figures import FigureSpec

_PAPER_FIGURES = tuple(f"fig{number}" for number in range(1, 10))
FIGURES = (*_PAPER_FIGURES, "tuning", "shapley", "contenders")
_ALL_PARTS = (*TABLE_BUILDERS, *FIGURES, "report")
_PARTS = {
    "all": _ALL_PARTS,
    "tables": tuple(TABLE_BUILDERS),
    "figures": _PAPER_FIGURES,
    **{name: (name,) for name in (*TABLE_BUILDERS, *_PAPER_FIGURES)},
    "report": _ALL_PARTS,  # the page includes every part
}
# The subset search is early, since later figures reuse its predictions. The other long computations
# are last, so that those figures are rendered meanwhile. An unlisted part has the sort key 0.
_BUILD_ORDER = {"fig1": -5, "fig2": -4, "fig4": -3, "table3": -2, "fig5": -1}
_BUILD_ORDER |= {"tuning": 1, "table2": 2, "fig7": 3}


def expand_parts(parts: Sequence[str]) -> list[str]:
    """Return the individual tables and figures that `parts` names, in the paper's order."""
    unknown_parts = [str(part) for part in parts if part not in _PARTS]
    if unknown_parts or not parts:
        reason = f"There is no part {', '.join(unknown_parts)}." if parts else "No part is chosen."
        example = Setting("parts", ["table1", "fig2"])
        raise InputError(t"{reason} Choose from {', '.join(_PARTS)}, as in {example}.")
    return [name for name in _ALL_PARTS if any(name in _PARTS[part] for part in parts)]


@dataclass(frozen=True)
class RenderedFigure:
    """The contents of a figure's files, with its width and caption."""

    files: dict[str, bytes]  # by suffix
    width_inches: float
    caption: str


class Report:
    """The paper's tables, figures and verdicts for one study. Each is computed on first use."""

    def __init__(self, study: Study, stamp: bool = True) -> None:
        """Without `stamp`, figures of real data do not name the dataset. A mock's always do."""
        provenance = study.candidates.about
        self.study = study
        self.label = provenance.label if stamp or provenance.origin.is_mock else ""
        self.tables: dict[str, PaperTable] = {}
        self.rendered_figures: dict[str, RenderedFigure] = {}
        self.skip_reasons: dict[str, str] = {}  # by part name

    def __repr__(self) -> str:
        sample = self.study.selected_sample
        return f"<Report on {len(sample):,} halos of {sample.about.label}>"

    def table(self, name: str) -> pd.DataFrame:
        """Return `table1`, `table2` or `table3`, as in its CSV file."""
        return TABLE_BUILDERS[_require_part_name(name, TABLE_BUILDERS)](self.study).csv_frame

    def figure(self, name: str) -> Figure:
        """Return one of `fig1` to `fig9`, `tuning`, `shapley` and `contenders`."""
        return self._prepare_figure(name).draw(self.label)

    def verdicts(self) -> pd.DataFrame:
        """Return the paper's conclusions, with a row for each statistic that tests one."""
        label = self.study.candidates.about.label
        return build_verdict_table(self.evaluated_verdicts).assign(dataset=label)

    @cached_property
    def evaluated_verdicts(self) -> list[Verdict]:
        """A verdict on each conclusion."""
        return evaluate_claims(self.study)

    def build_parts(self, part_names: Sequence[str]) -> None:
        """Build each part, or record why it is omitted. A second thread renders the figures."""
        finished_names = {"report", *self.tables, *self.rendered_figures, *self.skip_reasons}
        pending_names = [name for name in part_names if name not in finished_names]
        futures, renderer = {}, ThreadPoolExecutor(1)
        try:
            for name in sorted(pending_names, key=lambda name: _BUILD_ORDER.get(name, 0)):
                try:
                    if name in TABLE_BUILDERS:
                        self.tables[name] = TABLE_BUILDERS[name](self.study)
                    else:
                        futures[name] = renderer.submit(
                            self._render_figure, self._prepare_figure(name)
                        )
                except UnsupportedError as error:
                    self.skip_reasons[name] = str(error)
            for name in filter(futures.__contains__, pending_names):
                self.rendered_figures[name] = futures[name].result()
        finally:
            renderer.shutdown(cancel_futures=True)

    def get_tables(self) -> Tables:
        """Return the tables computed so far, under the names of their CSV files."""
        tables = {f"tables/{name}": table.csv_frame for name, table in self.tables.items()}
        if self.study.is_computed("search"):
            tables["efs"] = self.study.search.table.assign(dataset=self.study.sample.about.label)
        if "evaluated_verdicts" in vars(self):
            tables["verdicts"] = self.verdicts()
        return tables

    def get_figures(self) -> Figures:
        """Return a function that draws each figure, under the name of its file."""
        return {f"figures/{name}": partial(self.figure, name) for name in FIGURES}

    def get_rendered_files(self) -> dict[str, bytes]:
        """Return the Markdown, LaTeX and image files of the parts built so far, by path."""
        files = {}
        for name, table in self.tables.items():
            title = name.replace("table", "Table ")
            files[f"tables/{name}.md"] = format_markdown_table(table, title).encode()
            files[f"tables/{name}.tex"] = format_latex_table(table, name).encode()
        for name, figure in self.rendered_figures.items():
            files |= {f"figures/{name}.{suffix}": data for suffix, data in figure.files.items()}
        return files

    def get_metrics(self) -> dict[str, float]:
        """Return the main metrics among the results that the study has computed."""
        study, metrics = self.study, dict[str, float]()
        if study.is_computed("search"):
            for row in study.search.top(1).to_dict("records"):
                metrics[f"best_r2_size{row['n_features']}"] = row["r2"]
                if row["n_features"] == len(study.feature_names):
                    metrics |= {name: row[name] for name in SCORE_NAMES}
        if study.is_computed("holdout_predictions"):
            metrics |= compute_holdout_metrics(*study.holdout_predictions)
        if study.is_computed("tuning"):
            metrics["tuned_r2"] = study.tuning.scores["r2"]
        return metrics

    def html(self, extra_provenance: Mapping[str, str] | None = None) -> str:
        """Return a self-contained page without scripts, which also lists `extra_provenance`."""
        self.build_parts(_ALL_PARTS)
        environment = Environment(
            loader=FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["base64"] = lambda content: b64encode(content).decode()
        study = self.study
        extra_names = [name for name in study.feature_names if name not in study.ranks]
        sufficient_subset = study.search.find_smallest_sufficient()
        return environment.get_template("report.html.jinja").render(
            report=self,
            provenance=study.sample.about,
            paper=load_published_values(),
            deviations=list_deviations(study.sample),
            provenance_entries=_describe_provenance(study, extra_provenance or {}),
            extra_features={name: describe_feature(name) for name in extra_names},
            summary_table=_build_summary_table(study, self.get_metrics()),
            settings=_build_settings_table(study),
            cuts=_build_cuts_table(study),
            table3_comparison=_build_table3_comparison(study),
            sufficient_subset=sufficient_subset and format_bracketed(sufficient_subset),
        )

    def _prepare_figure(self, name: str) -> FigureSpec:
        from halo_rf.paper.figures import FIGURE_BUILDERS

        return FIGURE_BUILDERS[_require_part_name(name, FIGURES)](self.study)

    def _render_figure(self, spec: FigureSpec) -> RenderedFigure:
        from halo_rf.figures.style import render_figure

        figure = spec.draw(self.label)
        return RenderedFigure(render_figure(figure), figure.get_figwidth(), spec.caption)


def _require_part_name(name: str, part_names: Collection[str]) -> str:
    if name not in part_names:
        raise InputError(f"There is no {name!r}. Choose from {', '.join(part_names)}.")
    return name


def _describe_provenance(study: Study, extra_provenance: Mapping[str, str]) -> dict[str, str]:
    provenance, masses = study.sample.about, study.sample.log_mhalo
    origin = provenance.origin
    is_partial = any(box.partial for box in origin.boxes)
    partial_note = " This is a partial catalogue, without some of the simulation's halos."
    mass_range = f"{len(masses):,}, with log₁₀(M/M☉) from {masses.min():.2f} to {masses.max():.2f}."
    if (completeness_limit := provenance.complete_above) is not None:
        mass_range += (
            f" Their counts show that halos are missing below {completeness_limit:.2f}, and a "
            "partial catalogue can lack some of any mass."
            if is_partial
            else f" By its cuts and counts, the sample is complete above {completeness_limit:.2f}."
        )
    return {
        "Catalogue": f"{origin.source or provenance.label}.{partial_note * is_partial}",
        "Halos": mass_range,
        "Made by": f"halo-rf {version('halo-rf')}",
        **extra_provenance,
    }


def _build_summary_table(study: Study, metrics: dict[str, float]) -> PaperTable:
    paper = load_published_values()
    published_halo_count = sum(box.n_halos for box in paper.boxes.values())
    r2 = metrics.get("holdout_r2")
    mse = metrics.get("holdout_rmse_dex", float("nan")) ** 2
    rows = [
        ["Halos", f"{len(study.sample):,}", f"{published_halo_count:,}"],
        ["Holdout R²", format_cell(r2, "{:.3f}".format), f"{paper.holdout_r2:g}"],
        ["Holdout MSE [dex²]", format_cell(mse, "{:.4f}".format), f"{paper.holdout_mse:g}"],
    ]
    measured_cells, published_cells = (
        {
            row["n_features"]: f"{format_bracketed(row['features'])}: {row['r2']:.4f}"
            for _, row in best_subsets.iterrows()
        }
        for best_subsets in (study.search.top(1), paper.get_subset_scores().query("rank == 1"))
    )
    for size in sorted({1, 2, 3, max(measured_cells)} & set(measured_cells)):
        published_cell = published_cells.get(size, MISSING_CELL)
        rows.append([f"Best subset of {size}, and its R²", measured_cells[size], published_cell])
    if study.is_computed("importances"):
        top_features = study.importances.nlargest(len(paper.top_mdi_features), "mdi")["feature"]
        rows.append(["Highest MDI", ", ".join(top_features), ", ".join(paper.top_mdi_features)])
    caption = (
        "R² depends on the range of halo masses, so compare it only between similar samples. "
        "The MSE depends on that range less."
    )
    return PaperTable(caption, ["", study.sample.about.label, "Published"], rows)


def _build_settings_table(study: Study) -> PaperTable:
    provenance = study.sample.about
    definitions = provenance.origin.definitions

    def format_values(values: dict[str, object]) -> str:
        return ", ".join(
            f"{key}={format_value(value)}"
            for key, value in values.items()
            if key != "name" and value is not None
        )

    rows = {
        "Dataset": provenance.label,
        "Redshift": format_cell(provenance.origin.redshift, "{:.2f}".format),
        "Halo mass": definitions.halo_mass,
        "Magnitudes" if provenance.origin.magnitudes else "Stellar mass": definitions.stellar_mass,
        "Members": f"{definitions.membership}; {provenance.min_members} or more",
        "Selection": f"{provenance.selection} {format_values(provenance.selection_settings)}",
        "Features": ", ".join(study.feature_names),
        "Model": f"{study.estimator.name} {format_values(study.estimator.params)}",
        "Seed": str(study.seed),
    }
    return PaperTable("", ["Setting", "Value"], list(rows.items()))


def _build_cuts_table(study: Study) -> PaperTable:
    provenance = study.sample.about
    rows = [
        [f"{name} {cut.objects}: {cut.reason}", f"{cut.removed:,}", f"{cut.left:,}"]
        for name in dict.fromkeys(cut.dataset for cut in provenance.cuts)
        for objects in ("galaxies", "halos")
        for cut in provenance.cuts
        if (cut.dataset, cut.objects) == (name, objects)
    ]
    return PaperTable("What each cut removed, in order.", ["Cut", "Removed", "Left"], rows)


def _build_table3_comparison(study: Study) -> PaperTable:
    rows = []
    for row in build_table3(study).csv_frame.to_dict("records"):
        published_cells = [MISSING_CELL, MISSING_CELL]
        if pd.notna(row["published_features"]):
            # The errors are quoted as printed, including the misprints.
            score = f"{row['published_r2']:.4f} ± {row['published_r2_err']:g}"
            published_cells = [format_bracketed(row["published_features"]), score]
        size = str(row["n_features"]) if row["rank"] == 1 else ""
        measured_cells = [
            format_bracketed(row["features"]),
            format_score(row["r2"], row["r2_err"]),
            f"{row['rmse_dex']:.3f}",
        ]
        rows.append([size, str(row["rank"]), *measured_cells, *published_cells])
    header = ["Features", "Rank", "This run", "R²", "RMSE [dex]", "Published", "R²"]
    caption = (
        "Table 3 beside the paper's. Its errors for [126], [125] and [137] look like misprints."
    )
    return PaperTable(caption, header, rows)
