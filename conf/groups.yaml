defaults:
  - dataset: table
  - dataset@reference: table  # clusters with X-ray or lensing masses, once reference.path is set
  - survey: default
  - common
  - _self_

command: groups
model_uri: null  # a group finder that you trained; null: the built-in one
allow_mock: false  # true lets a finder trained on the mock process real data
selection:
  halo_mass: 200m  # of the masses returned: 200m, 200c, 500c or vir
calibrate: false  # true applies the offset and scatter measured on the reference masses

format: csv  # of the two tables: csv, parquet, fits, ecsv, vot or hdf5
figures: true
