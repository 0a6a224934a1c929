# The top seven ranks, and the total mass and number of all members.
ranks: [1, 2, 3, 4, 5, 6, 7]
top: null  # K: use ranks 1 to K instead
extra: [total, richness]
columns: []  # columns with one value for each halo
