"""From the keywords of `fit` and the histories to a bound model. Nothing here imports JAX."""
