"""Packing, maximisation, covariance, profiles and the bootstrap."""
