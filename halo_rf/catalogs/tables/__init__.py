"""Readers for users' own tables of galaxies or halos. `read.read_table` is the entry point.

A table passes through these stages:

1. Read a file into a DataFrame: `selection`, `files`, `text`, `raw`.
2. Normalize its cells to numbers, flags and IDs: `cells`, `ids`.
3. Validate the numbers, and convert them to standard units: `quantities`, `ranges`, `units`.
4. Join galaxies to their hosts, and cut rows: `groups`, `selection`.
5. Validate the rows and groups: `duplicates`, `validation`.
6. Build the Catalog: `read`, `galaxies`, `box`.
"""
