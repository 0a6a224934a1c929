# Settings of every command.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0  # of the folds, the estimator and a survey's noise
out: outputs/${command}/${oc.env:HALO_RF_LAUNCH,new}  # in a sweep, job N writes to out/N
trust: []  # packages, besides scikit-learn, that a stored model or run may import

tracking:
  dir: mlruns  # MLFLOW_TRACKING_URI, when set, names a server instead
  experiment: halo_rf

parallel:
  workers: null  # null: every core, or this job's share of them in a sweep
  backend: threads  # or dask
  address: null  # of the Dask scheduler

hydra:
  run:
    dir: .  # halo-rf creates `out` only after the input has been validated
  output_subdir: null
  sweep:
    dir: ${out}
    subdir: ${hydra.job.num}
