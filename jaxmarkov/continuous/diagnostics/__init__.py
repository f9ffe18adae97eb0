"""Checks of a fitted model against its data, and decoding of hidden states."""
