# @package _global_
# For efs: ranks the observables in a survey's cylinder by how well they predict halo mass.
defaults:
  - override /selection: survey
  - override /features: observables
  - override /model: smooth

features:
  ranks: [1, 2, 7]  # in the paper, these score as high as all seven
efs:
  register: none
