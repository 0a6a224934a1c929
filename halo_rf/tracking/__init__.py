"""MLflow stores, runs and registered models.

Except for `pyfunc` and `artifacts`, which MLflow itself loads, these modules import MLflow lazily,
within `store.configure_mlflow`.
"""
