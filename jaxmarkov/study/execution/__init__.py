"""Blocks of replicates on threads or a cluster, with checkpoints."""
