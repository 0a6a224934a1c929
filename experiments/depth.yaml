# @package _global_
# For efs: tests whether ranks 1, 2 and K are the best triple of the top K members, for each K.
efs:
  max_size: 3
  register: none
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      features.top: range(5,16)
