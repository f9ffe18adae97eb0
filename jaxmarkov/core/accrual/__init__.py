"""State probabilities, times in states and transition counts under Weibull and Gompertz rates."""
