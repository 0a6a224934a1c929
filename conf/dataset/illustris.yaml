# The original Illustris-1. Not in the paper: it has TNG100's resolution, and uses its cuts.
kind: subfind
name: illustris
path: null  # the output directory, or a single file
root: null  # or the directory that contains <simulation>/output
simulation: Illustris-1
snapshot: 135
min_log_mstar: 6.0
min_log_mhalo: 12.3
mstar_factor: 1.0  # applied after min_log_mstar
stellar_aperture: total  # or 2rhalf: within twice the stellar half-mass radius
band: null  # U, B, V, K, g, r, i or z: magnitudes instead of stellar masses
keep_flagged: false  # keep subhalos that SubhaloFlag marks as not cosmological
cache: true
