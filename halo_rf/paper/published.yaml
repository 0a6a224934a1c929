# The values quoted from Zhou & Han (2022), as printed.
citation: Zhou & Han (2022)
title: Mining the information content of member galaxies in the halo mass modelling

# Table 1 and section 2.2.
min_members: 7
definitions: {halo_mass: 200m, membership: r200m}
boxes:
  tng100:
    run: TNG100-1
    size_mpc: 110.7
    dm_per_side: 1820
    dm_mass_msun: 7.5e+6
    baryon_mass_msun: 1.4e+6
    min_log_mstar: 6.0
    min_log_mhalo: 12.3
    mstar_factor: 1.0
    n_halos: 1235
  tng300:
    run: TNG300-1
    size_mpc: 302.6
    dm_per_side: 2500
    dm_mass_msun: 5.9e+7
    baryon_mass_msun: 1.1e+7
    min_log_mstar: 7.0
    min_log_mhalo: 12.8
    mstar_factor: 1.4
    n_halos: 8413

# Table 2.
hyperparameters: {n_estimators: 190, max_depth: 11, min_samples_leaf: 10, min_samples_split: 10}

# Figure 2.
holdout_r2: 0.946
holdout_mse: 0.01

# Figure 4: the two most important features.
top_mdi_features: [sm1, sm7]

# Table 3: ranks, R² and its error, best first. The errors of [126], [125] and [137] are probably
# misprints.
subsets:
  - ["1", 0.8395, 0.00283]
  - ["7", 0.8263, 0.00219]
  - ["6", 0.8144, 0.00337]
  - ["5", 0.7913, 0.00572]
  - ["14", 0.9246, 0.00057]
  - ["13", 0.9244, 0.00136]
  - ["15", 0.9244, 0.00136]
  - ["16", 0.9239, 0.00119]
  - ["127", 0.9440, 0.00064]
  - ["126", 0.9423, 0.0076]
  - ["125", 0.9407, 0.000104]
  - ["137", 0.9402, 0.00012]
  - ["1237", 0.9466, 0.0008]
  - ["1247", 0.9463, 0.00075]
  - ["1257", 0.9457, 0.00082]
  - ["1267", 0.9447, 0.00073]
  - ["12347", 0.9471, 0.00083]
  - ["12357", 0.9471, 0.00093]
  - ["12367", 0.9467, 0.00088]
  - ["12457", 0.9464, 0.00081]
  - ["123457", 0.9472, 0.00086]
  - ["123467", 0.9471, 0.00084]
  - ["123567", 0.9470, 0.00095]
  - ["124567", 0.9464, 0.00082]
  - ["1234567", 0.9471, 0.00088]
