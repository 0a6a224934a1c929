# The central and eleven satellites.
ranks: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]
top: null  # K: use ranks 1 to K instead
extra: []  # any of gapJ_K, sumN, total, richness
