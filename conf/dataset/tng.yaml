# The paper's sample (section 2.2): TNG100-1 and TNG300-1, with separate cuts.
kind: joined
name: tng
root: null  # the directory that contains TNG100-1/output and TNG300-1/output
stellar_aperture: total  # or 2rhalf: within twice the stellar half-mass radius
band: null  # U, B, V, K, g, r, i or z: magnitudes instead of stellar masses
keep_flagged: false  # keep subhalos that SubhaloFlag marks as not cosmological
cache: true
boxes:
  tng100:
    path: null  # its output directory, if that is not under root
    simulation: TNG100-1
    snapshot: 99
    min_log_mstar: 6.0
    min_log_mhalo: 12.3
    mstar_factor: 1.0
  tng300:
    path: null
    simulation: TNG300-1
    snapshot: 99
    min_log_mstar: 7.0
    min_log_mhalo: 12.8
    mstar_factor: 1.4  # applied after min_log_mstar
