"""Mergeable moments and the performance measures computed from them."""
