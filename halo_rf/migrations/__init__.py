"""Conversion of everything that an earlier release stored. No other package reads those formats.

`records` converts plain data, `estimators` skops files, and `stores` MLflow databases. Each reader
calls one function here on load, and then handles only the current format.
"""
