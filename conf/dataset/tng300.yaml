# TNG300-1, with the cuts and the resolution factor of section 2.2 of the paper.
kind: subfind
name: tng300
path: null  # the output directory, or a single file
root: null  # or the directory that contains <simulation>/output
simulation: TNG300-1
snapshot: 99
min_log_mstar: 7.0
min_log_mhalo: 12.8
mstar_factor: 1.4  # applied after min_log_mstar
stellar_aperture: total  # or 2rhalf: within twice the stellar half-mass radius
band: null  # U, B, V, K, g, r, i or z: magnitudes instead of stellar masses
keep_flagged: false  # keep subhalos that SubhaloFlag marks as not cosmological
cache: true
