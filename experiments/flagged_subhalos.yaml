# @package _global_
# Excludes, then includes, the subhalos that SubhaloFlag marks as not cosmological.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset.keep_flagged: false,true
