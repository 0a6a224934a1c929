# The observables of a spectroscopic survey: all_members, plus velocities and projected radii.
ranks: [1, 2, 3, 4, 5, 6, 7]
top: null  # K: use ranks 1 to K instead
extra:
  - total
  - richness
  - sigma_v
  - median_radius
  - total_250kpc
  - total_500kpc
  - richness_250kpc
  - richness_500kpc
columns: []  # columns with one value for each halo
