"""Driving LAMMPS: outlast reads the script, and hands the user's own binary one command at a time."""
