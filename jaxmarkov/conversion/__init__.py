"""Cycle lengths, stochastic roots, generators and embeddability."""

# The largest error of a conversion that is called exact.
EXACT_TOLERANCE = 1e-9
