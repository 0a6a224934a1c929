# A box observed as a survey, with the groups of the built-in finder (docs/finder.md).
name: learnt
halo_mass: 200m       # 200m, 200c, 500c or vir
min_members: null     # null: 1
mass_limit: 9.0       # log Msun (or a magnitude)
noise_dex: 0.15       # added to every stellar mass before any cut
axis: z               # the line of sight
max_fit_halos: 20000  # a fit subsamples the commonest groups to about this count; null uses all
