"""True models and their simulated replicates."""
