"""Likelihoods of packed data, with their derivatives."""
