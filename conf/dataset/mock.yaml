# A generated mock of TNG100 + TNG300: not real data. See docs/mock.md.
kind: mock
seed: 0                  # another seed is another realisation
scale: 1.0               # multiplies each box's volume
stellar_aperture: total  # or 2rhalf: the stars within twice the half-mass radius
keep_flagged: false      # keep the galaxy fragments that TNG's SubhaloFlag marks
boxes:
  tng100:
    min_log_mstar: 6.0
    min_log_mhalo: 12.3
    mstar_factor: 1.0
  tng300:
    min_log_mstar: 7.0
    min_log_mhalo: 12.8
    mstar_factor: 1.4
