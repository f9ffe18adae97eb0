"""Chains and processes with known parameters, and their cohort traces."""
