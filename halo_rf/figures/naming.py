"""Text labels for feature subsets and hyperparameter values, shared by figures and tables."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from math import inf
from numbers import Real
from string import ascii_letters
from typing import Any

import pandas as pd

from halo_rf.search.result import parse_subset

Subset = tuple[str, ...]
ORDINAL_LABELS = ("Best", "Second", "Third", "Fourth")  # among the subsets of one size
_MAX_LABEL_LENGTH = 24


def parse_rank(feature_name: str) -> int | None:
    """Return the rank in `feature_name`, such as 7 for `sm7`, or None for any other feature."""
    match = re.fullmatch(r"sm(\d+)", feature_name)
    return int(match[1]) if match else None


def format_bracketed(subset: str | Sequence[str]) -> str:
    """Return the label of `subset`: `[127]` for `sm1+sm2+sm7`, or in general `[1-3 12 total]`."""
    feature_names = parse_subset(subset) if isinstance(subset, str) else subset
    ranks = [rank for name in feature_names if (rank := parse_rank(name))]
    extra_names = [name for name in feature_names if not parse_rank(name)]
    if not extra_names and max(ranks) < 10:
        return f"[{''.join(map(str, ranks))}]"
    separator = ", " if any(" " in name for name in extra_names) else " "
    if (len(ranks) == 1 and ranks[0] >= 10) or any(name[0].isdigit() for name in extra_names):
        return f"[{separator.join(feature_names)}]"  # [12] would denote ranks 1 and 2
    tokens: list[str] = []
    for _, group in groupby(enumerate(ranks), lambda item: item[1] - item[0]):
        rank_run = [str(rank) for _, rank in group]
        tokens += [f"{rank_run[0]}-{rank_run[-1]}"] if len(rank_run) > 2 else rank_run
    return f"[{separator.join(tokens + extra_names)}]"


def abbreviate_features(subsets: Iterable[str]) -> tuple[dict[str, str], str]:
    """Return the labels of `subsets`, and a legend of the abbreviations in them.

    If any label is too long, a letter replaces every feature that is not a rank. Otherwise the
    legend is empty.
    """
    features = {subset: parse_subset(subset) for subset in subsets}
    labels = {subset: format_bracketed(subset) for subset in features}
    if max(map(len, labels.values())) <= _MAX_LABEL_LENGTH:
        return labels, ""
    extra_names = {name for subset in features for name in features[subset] if not parse_rank(name)}
    letters = dict(zip(sorted(extra_names), ascii_letters, strict=False))
    for subset, feature_names in features.items():
        abbreviations = [letters.get(name, name) for name in feature_names if not parse_rank(name)]
        rank_names = filter(parse_rank, feature_names)
        labels[subset] = format_bracketed([*rank_names, *sorted(abbreviations)])
    return labels, ", ".join(f"{letter}={name}" for name, letter in letters.items())


def format_value(value: Any) -> str:
    """Format a hyperparameter's `value`. None or NaN, such as an unlimited depth, is `none`."""
    if pd.isna(value) is True:
        return "none"
    return str(float(f"{value:g}") if isinstance(value, float) else value)


def sort_values(values: Iterable[Any]) -> list[Any]:
    """Sort a hyperparameter's `values`: numbers ascending, then the others in input order."""
    return sorted(
        values,
        key=lambda value: float(value) if isinstance(value, Real) and value == value else inf,
    )
