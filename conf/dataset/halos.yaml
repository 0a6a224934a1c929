# Any table with one row per halo. Name its columns in `target` and `features.columns`.
kind: halos
name: halos  # the prefix of registered model names
path: null  # delimited text, or any file that astropy's Table.read reads
columns:
  id: null  # the halo's ID; by default its row number, from 0

min: {}  # keep rows at or above a value: +dataset.min.n_particles=1000
max: {}  # keep rows at or below a value

# These are missing values if they are far outside the range of a column's other values.
sentinels: [-9999, -999, -99.99, -99.9, -99, 99, 99.9, 99.99, 999, 9999]
repeats: refuse  # halos that are listed twice: refuse, drop the copies, or keep them
part: null  # the name or number of the table, where the file holds several
format: null  # for Table.read, such as ascii.cds; detected by default
read_options: {}  # for Table.read: +dataset.read_options.readme=ReadMe
encoding: utf-8  # of text
decimal_comma: null  # true if 10,5 means 10.5; by default inferred from the first rows
