# Only the central galaxy.
ranks: [1]
top: null  # K: use ranks 1 to K instead
extra: []  # such as gap1_2, total, sigma_v or median:g_r; see docs/training.md
columns: []  # columns with one value for each halo
