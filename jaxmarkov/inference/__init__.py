"""Confidence intervals and the bootstrap, for every kind of model."""
