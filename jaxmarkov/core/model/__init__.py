"""The model: linear predictors, generators and emissions."""
