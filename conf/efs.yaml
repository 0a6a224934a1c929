defaults:
  - study
  - search@efs: default
  - common
  - _self_

command: efs
efs:
  register: best  # refit and register the best subset of each size; or all, or none
  child_runs: 4  # above 255 subsets, only this many of each size get a run of their own
