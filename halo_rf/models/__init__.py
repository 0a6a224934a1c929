"""Estimators, their intervals, and the range in which a fitted model may be used."""
