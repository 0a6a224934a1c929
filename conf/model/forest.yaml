# The paper's random forest, with the hyperparameters of its Table 2.
name: forest
_target_: sklearn.ensemble.RandomForestRegressor
n_estimators: 190
max_depth: 11
min_samples_leaf: 10
min_samples_split: 10
max_features: 1.0  # the fraction of features considered at a split, or sqrt or log2

grid:  # the values that `tune` searches, in the order of section 3.4
  n_estimators: [10, 30, 50, 70, 100, 130, 160, 190, 220, 250, 300]
  max_depth: [3, 5, 7, 8, 9, 10, 11, 12, 13, 15, 20]
  min_samples_leaf: [1, 2, 5, 10, 15, 20, 30, 50]
  min_samples_split: [2, 5, 10, 20, 30, 50, 100]
