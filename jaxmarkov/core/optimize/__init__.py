"""Optimisers as state machines, and the batched maximiser."""
