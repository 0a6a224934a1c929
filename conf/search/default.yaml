max_size: null  # score only the subsets with at most this many features
always: []  # score only the subsets that contain these features, such as [sm1]
engine: auto  # or sklearn: fit the subsets one by one
resume: true  # resume an interrupted search from its checkpoints
