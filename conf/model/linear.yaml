# Ordinary least squares.
name: linear
_target_: sklearn.linear_model.LinearRegression
