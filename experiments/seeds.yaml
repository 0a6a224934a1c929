# @package _global_
# Measures the variance of a result due to the random folds and bootstrap samples.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(0,5)
