"""GROMACS checkpoints by itself. outlast sets the pace, protects each one, and resumes with the right options."""
