# One CAMELS box. Not in the paper: TNG300's min_log_mstar, and a low min_log_mhalo for a small box.
kind: subfind
name: camels
path: null  # a file such as groups_090.hdf5, or its directory
root: null  # or the directory that contains <simulation>/output
simulation: null  # a name for the results, such as SIMBA
snapshot: null  # required only for a directory with several snapshots
min_log_mstar: 7.0
min_log_mhalo: 12.0
mstar_factor: 1.0  # applied after min_log_mstar
stellar_aperture: total  # or 2rhalf: within twice the stellar half-mass radius
band: null  # U, B, V, K, g, r, i or z: magnitudes instead of stellar masses
keep_flagged: false  # keep subhalos that SubhaloFlag marks as not cosmological
cache: true
