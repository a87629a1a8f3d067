"""A cloud's warnings that this machine is about to go."""
