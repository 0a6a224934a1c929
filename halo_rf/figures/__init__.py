"""Figures. A `plot_*` function draws one figure from results, and returns it."""
