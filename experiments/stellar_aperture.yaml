# @package _global_
# Sweeps the stellar mass aperture: total, or within twice the half-mass radius.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset.stellar_aperture: total,2rhalf
