# @package _global_
# Sweeps the halo mass definition, which also sets the membership radius.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      selection.halo_mass: 200m,200c,500c,vir
