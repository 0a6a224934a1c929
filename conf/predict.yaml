defaults:
  - dataset: mock
  - selection: null  # a simulation is observed as in training
  - common
  - _self_

command: predict
model_uri: null  # models:/NAME/VERSION, or a model's directory; null is the built-in model
selection:
  halo_mass: null  # the built-in model gives 200m (by default), 200c, 500c or vir
allow_mock: false  # true lets a model trained on the mock predict real data
shift_dex: 0.0  # added to every stellar mass and mass limit
transfer_scatter_dex: null  # null: as measured, or 0 within the training simulation
extra_scatter_dex: 0.0  # added in quadrature to the intervals
max_redshift_offset: 0.2  # from the redshift of the training halos
calibrate: false  # true calibrates on the reference masses in dataset.columns.halo_mass
