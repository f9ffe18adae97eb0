"""Random keys, and simulators of chains and processes."""
