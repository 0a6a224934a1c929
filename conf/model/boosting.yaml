# Histogram gradient boosting: small trees, each fitted to the residuals of the previous trees.
name: boosting
_target_: sklearn.ensemble.HistGradientBoostingRegressor
learning_rate: 0.05
max_iter: 200  # the number of trees
max_leaf_nodes: 8
max_depth: null
min_samples_leaf: 10
l2_regularization: 0.0
early_stopping: false  # scikit-learn's default enables it above 10,000 halos

grid:  # the values that `tune` searches
  learning_rate: [0.02, 0.05, 0.1, 0.2]
  max_iter: [50, 100, 200, 400]
  max_leaf_nodes: [2, 4, 8, 16, 31]
  min_samples_leaf: [5, 10, 20, 50]
