"""LAMMPS, GROMACS and NAMD, each wrapped as an ordinary worker that saves files."""
