# Generated periodic boxes, each with a random galaxy-halo relation: not real data.
# See docs/finder.md.
kind: universes
seed: 0              # determines each box's parameters and galaxies
count: 8
size_mpc: 100        # comoving
redshift: 0.0        # up to 1
min_log_mstar: 8.5
min_log_mhalo: 12.3  # the cut of selection=paper
