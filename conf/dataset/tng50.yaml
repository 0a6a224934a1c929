# TNG50-1. Not in the paper: the cuts are extrapolated from those of TNG300 and TNG100.
kind: subfind
name: tng50
path: null  # the output directory, or a single file
root: null  # or the directory that contains <simulation>/output
simulation: TNG50-1
snapshot: 99
min_log_mstar: 5.0
min_log_mhalo: 11.8
mstar_factor: 1.0  # applied after min_log_mstar
stellar_aperture: total  # or 2rhalf: within twice the stellar half-mass radius
band: null  # U, B, V, K, g, r, i or z: magnitudes instead of stellar masses
keep_flagged: false  # keep subhalos that SubhaloFlag marks as not cosmological
cache: true
