"""Tables 1 to 3, and their Markdown and LaTeX output, with special characters escaped."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from tabulate import tabulate

from halo_rf.figures.naming import ORDINAL_LABELS, abbreviate_features, format_value, sort_values
from halo_rf.paper.published import count_halos, load_published_values
from halo_rf.paper.study import Study

MISSING_CELL = "—"
_DIGITS, _SUPERSCRIPTS = "0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # After \\, these would be parsed as its arguments.
        **{character: f"{{{character}}}" for character in "[]*"},
        **{character: f"${character}$" for character in "<>|"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "−": "$-$",
        "\N{EN DASH}": "--",
        "—": "---",
        "☉": r"$_\odot$",
        "\n": " ",
    }
)
_CHARACTERS_PER_COLUMN, _CHARACTERS_PER_PAGE = 55, 85  # text widths of a two-column journal


@dataclass(frozen=True)
class PaperTable:
    """A formatted table. The first column is left-aligned, and the others are right-aligned."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    csv_frame: pd.DataFrame = field(default_factory=pd.DataFrame)  # the unformatted values
    legend: str = ""  # defines any feature abbreviations in the cells


def format_cell(value: Any, formatter: Callable[[Any], str] = "{:g}".format) -> str:
    """Return `formatter(value)`, or a dash if `value` is missing."""
    return MISSING_CELL if pd.isna(value) else formatter(value)


def format_score(r2: float, error: float) -> str:
    """Format `r2` with its `error`, as in Table 3."""
    return f"{r2:.4f} ± {error:.4f}".replace("-", "−")


def _format_scientific(value: float) -> str:
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}×10" + "".join(_SUPERSCRIPTS[int(digit)] for digit in str(int(exponent)))


# The CSV columns of Table 1, with their titles and formatters.
_BOX_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "dataset": ("Dataset", str),
    "size_mpc": ("Side [Mpc]", "{:.1f}".format),
    "dm_per_side": ("DM particles", "{:.0f}³".format),
    "dm_mass_msun": ("DM mass [M☉]", _format_scientific),
    "baryon_mass_msun": ("Baryon mass [M☉]", _format_scientific),
    "min_log_mstar": ("Stellar cut", "{:g}".format),
    "min_log_mhalo": ("Halo cut", "{:g}".format),
    "mstar_factor": ("Factor", "{:g}".format),
    "n_halos": ("Halos", "{:,}".format),
}


def build_table1(study: Study) -> PaperTable:
    """Return the cuts and halo counts of the boxes in `study`, followed by the published ones."""
    provenance, paper = study.selected_sample.about, load_published_values()
    boxes = {box.name: box.model_dump() for box in provenance.origin.boxes}
    unused_cuts = {"min_log_mhalo": None} if provenance.observed else {}
    records = [
        boxes.get(name, {})
        | unused_cuts
        | {"dataset": name, "source": "this run", "n_halos": count}
        for name, count in count_halos(study.selected_sample).items()
    ]
    records += [
        box.model_dump() | {"dataset": box.run, "source": "published"}
        for box in paper.boxes.values()
    ]
    frame = pd.DataFrame(records, columns=["source", *_BOX_COLUMNS])
    frame = frame.astype({"dm_per_side": "Int64"})
    cells = [
        [format_cell(row[column], formatter) for column, (_, formatter) in _BOX_COLUMNS.items()]
        for row in frame.to_dict("records")
    ]
    for row, record in zip(cells, records, strict=True):
        row[0] += " (published)" if record["source"] == "published" else ""
        row[0] += " (partial)" if record.get("partial") else ""
    caption = (
        f"The dataset, {provenance.label}, followed by the simulations of {paper.citation}: box "
        "side length, particle count and masses, log10 of the minimum stellar and halo mass in "
        "M☉, stellar mass correction factor, and number of selected halos."
    )
    return PaperTable(caption, [title for title, _ in _BOX_COLUMNS.values()], cells, frame)


def build_table2(study: Study) -> PaperTable:
    """Return the hyperparameters: tuned (with ties), published, and used by the rest of `study`."""
    tuning, provenance = study.tuning, study.sample.about
    hyperparameters, trials = list(tuning.hyperparameters), tuning.trials
    reference_values: dict[str, dict[str, Any]] = {}
    if study.estimator.name == "forest":
        reference_values["published"] = load_published_values().hyperparameters
    reference_values["used"] = {name: study.estimator.get_param(name) for name in hyperparameters}
    records = [
        [source, *map(values.get, hyperparameters)]
        for source, values in {"tuned": tuning.best_params, **reference_values}.items()
    ]
    frame = pd.DataFrame(records, columns=["source", *hyperparameters], dtype=object)

    cells = []
    for name in hyperparameters:
        tied_values = _list_near_optimal_values(trials, name, standard_errors=0)
        near_values = _list_near_optimal_values(trials, name, standard_errors=1)
        frame.loc[0, f"{name}_tied"] = " ".join(tied_values)
        frame.loc[0, f"{name}_within_error"] = " ".join(near_values)
        best_cell = ", ".join(tied_values) + (" (tied)" if len(tied_values) > 1 else "")
        reference_cells = [
            format_value(values.get(name, MISSING_CELL)) for values in reference_values.values()
        ]
        cells.append([name, best_cell, ", ".join(near_values), *reference_cells])
    frame["dataset"] = frame["source"].map({"tuned": provenance.origin.name})
    header = ["Hyperparameter", "Best", "Within one error", *map(str.capitalize, reference_values)]
    caption = (
        f"Hyperparameters of the {study.estimator.name} model on {provenance.label}: all values "
        "with the best score, and those within one standard error of it. This sample barely "
        "distinguishes the latter, so all of them, including any published value, are consistent "
        "with the data. The other tables and figures use the last column. The best of "
        f"{len(trials)} {study.tune.strategy} trials has a five-fold R² of "
        f"{format_score(tuning.scores['r2'], tuning.scores['r2_err'])} on the "
        f"{len(tuning.row_indices):,} halos outside the holdout."
    )
    return PaperTable(caption, header, cells, frame)


def _list_near_optimal_values(
    trials: pd.DataFrame, hyperparameter: str, standard_errors: float
) -> list[str]:
    """Return the values of `hyperparameter` whose R² is within `standard_errors` of its best."""
    trials = trials[trials["stage"].isin([hyperparameter, "joint"])]
    best_trial = trials.iloc[trials["r2"].argmax()]
    min_r2 = best_trial["r2"] - standard_errors * best_trial["r2_err"]
    values = trials.loc[trials["r2"] >= min_r2, hyperparameter]
    return list(dict.fromkeys(map(format_value, sort_values(values))))


def build_table3(study: Study) -> PaperTable:
    """Return the four best subsets per size. The CSV adds the published ones, by size and rank."""
    index_columns = ["n_features", "rank"]
    scores = study.search.top(len(ORDINAL_LABELS))
    scores = scores[[*index_columns, "features", "r2", "r2_err", "rmse_dex"]]
    published_scores = load_published_values().get_subset_scores().set_index(index_columns)
    frame = scores.join(published_scores.add_prefix("published_"), on=index_columns)
    frame["dataset"] = study.sample.about.origin.name

    subset_labels, abbreviations = abbreviate_features(scores["features"])
    ordinals = ORDINAL_LABELS[: int(scores["rank"].max())]
    header = ["Features", *(title for ordinal in ordinals for title in (ordinal, "R²"))]
    cells = []
    for size, group in scores.groupby("n_features"):
        row = [str(size)]
        for subset, r2, error in group[["features", "r2", "r2_err"]].to_numpy():
            row += [subset_labels[subset], format_score(r2, error)]
        cells.append(row + [""] * (len(header) - len(row)))
    caption = (
        f"The best subsets per size on {study.sample.about.label}, from {len(study.sample):,} "
        f"halos with the {study.estimator.name} model. Numbers in brackets are ranks, one digit "
        "per rank unless separated by spaces: [12] is the central with the second galaxy. Scores "
        "are the mean R² of five folds, with its standard error."
    )
    legend = f"Feature abbreviations: {abbreviations}." if abbreviations else ""
    return PaperTable(f"{caption} {legend}".strip(), header, cells, frame, legend)


# The keys are public: they name the output files.
TABLE_BUILDERS = {"table1": build_table1, "table2": build_table2, "table3": build_table3}


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown and HTML special characters escaped."""
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    """Escape LaTeX special characters in `text`, and convert the tables' Unicode for pdflatex."""
    superscript_to_digit = str.maketrans(_SUPERSCRIPTS, _DIGITS)
    return re.sub(
        f"[{_SUPERSCRIPTS}]+",
        lambda match: f"$^{{{match[0].translate(superscript_to_digit)}}}$",
        text.translate(_LATEX_ESCAPES),
    )


def format_markdown_table(table: PaperTable, title: str) -> str:
    """Return `table` as a pipe table whose columns are also aligned in plain text."""
    header, *cells = [list(map(escape_markdown, row)) for row in (table.header, *table.rows)]
    alignment = ["left", *["right"] * (len(header) - 1)]
    body = tabulate(cells, header, "pipe", colalign=alignment, disable_numparse=True)
    return f"**{title}.** {escape_markdown(table.caption)}\n\n{body}\n"


def format_latex_table(table: PaperTable, name: str) -> str:
    """Return `table` as a float labelled `tab:name`. One wider than the page requires graphicx."""
    header, *lines = [
        " & ".join(map(escape_latex, row)) + r" \\" for row in (table.header, *table.rows)
    ]
    alignment = "l" + "r" * (len(table.header) - 1)
    body = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *lines]
    body += [r"\hline", r"\end{tabular}%"]
    width = sum(max(map(len, column)) + 2 for column in zip(table.header, *table.rows, strict=True))
    if width > _CHARACTERS_PER_PAGE:
        body = [r"\resizebox{\textwidth}{!}{%", *body, "}"]
    environment = "table*" if width > _CHARACTERS_PER_COLUMN else "table"
    preamble = [
        r"\centering\small",
        rf"\caption{{{escape_latex(table.caption)}}}",
        rf"\label{{tab:{name}}}",
        r"\smallskip\renewcommand{\arraystretch}{1.15}",
    ]
    return "\n".join([rf"\begin{{{environment}}}", *preamble, *body, rf"\end{{{environment}}}", ""])
