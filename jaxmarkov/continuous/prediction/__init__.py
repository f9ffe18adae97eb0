"""Quantities that a fitted model implies, and simulation from it."""
