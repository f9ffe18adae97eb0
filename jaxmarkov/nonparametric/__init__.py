"""Aalen-Johansen and Nelson-Aalen estimators for exactly timed histories. They need NumPy only."""
