"""Labelled estimates and their rendering as text and HTML."""
