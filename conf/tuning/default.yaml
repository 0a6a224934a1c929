# sequential: one hyperparameter after another, as in section 3.4. joint: TPE over all at once.
strategy: sequential
n_trials: 40  # for the joint strategy
grid: {}  # lists that replace or add to those in the model's grid; null removes one
