# The recommended estimator: ridge regression on linear, additive spline and quadratic terms.
name: smooth
_target_: halo_rf.models.smooth.smooth
n_knots: 4  # of each feature's spline
# A term with a larger weight is penalised less, so the fit shrinks towards a linear one.
line_weight: 3.0
spline_weight: 1.0
product_weight: 0.2
# The penalty is selected by leave-one-out error from n_alphas log-spaced values.
min_alpha: 0.0001
max_alpha: 1000.0
n_alphas: 15

grid:  # the values that `tune` searches
  n_knots: [2, 3, 4, 5, 6, 8]
  product_weight: [0.0, 0.05, 0.1, 0.2, 0.5, 1.0]
  line_weight: [1.0, 3.0, 10.0]
