"""Slurm and LSF. The controller runs inside the allocation, and asks for the next one as it leaves."""
