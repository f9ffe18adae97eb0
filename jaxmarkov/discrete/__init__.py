"""Discrete-time fits, cycle lengths, generators of matrices, and known models."""
