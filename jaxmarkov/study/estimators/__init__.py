"""The estimators that a study applies to a batch of replicates."""
