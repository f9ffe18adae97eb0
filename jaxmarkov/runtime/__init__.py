"""Where compiled code runs: float64, the compile cache, and blocks over cores or devices."""
