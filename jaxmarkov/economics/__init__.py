"""Cost-effectiveness analysis of strategies, with probabilistic sensitivity analysis."""
