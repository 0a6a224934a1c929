# The paper's inputs: the central and the six most massive satellites.
ranks: [1, 2, 3, 4, 5, 6, 7]
top: null  # K: use ranks 1 to K instead
extra: []  # any of gapJ_K, sumN, total, richness
