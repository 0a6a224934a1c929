# A box observed as a survey: noisy stellar masses, and a group for each galaxy that is the most
# massive in the cylinder around it.
name: survey
centres: observed     # or halos: only true centrals, which an observer cannot identify
halo_mass: 200m       # 200m, 200c, 500c or vir
min_members: null     # null: 1
aperture_kpc: 1000    # projected radius
velocity_kms: 1000    # half-width along the line of sight
mass_limit: 9.0       # log Msun (or a magnitude); from a range, [9,10.5], each group draws one
noise_dex: 0.15       # added to every stellar mass before any cut
axis: z               # the line of sight
max_fit_halos: 20000  # a fit subsamples the commonest groups to about this count; null uses all
