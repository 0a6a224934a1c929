# Section 2.2: the galaxies inside the true halo radius, of halos above each box's mass cut.
name: paper
halo_mass: 200m         # 200m, 200c, 500c or vir; the sphere has the matching radius
min_members: null       # null: 7, or the deepest rank in use if that is larger
members: sphere         # or fof: the galaxies of the halo's friends-of-friends group
central: first_subhalo  # or most_massive
