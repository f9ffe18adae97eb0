"""Linear algebra for batches of small matrices, without LAPACK."""
