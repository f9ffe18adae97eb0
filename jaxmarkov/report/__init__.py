"""Plots and HTML pages. No statistics."""
