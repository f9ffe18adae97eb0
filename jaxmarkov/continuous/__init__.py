"""Continuous-time models: from options and histories to arrays, and from arrays to labelled results."""
