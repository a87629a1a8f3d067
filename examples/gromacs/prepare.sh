#!/bin/sh
# Makes water.tpr: a small box of water.
set -e
printf '#include "oplsaa.ff/forcefield.itp"\n#include "oplsaa.ff/spce.itp"\n[ system ]\nwater\n[ molecules ]\n' > topol.top
gmx -quiet solvate -cs spc216.gro -box 1.9 1.9 1.9 -o conf.gro -p topol.top
gmx -quiet grompp -f water.mdp -c conf.gro -p topol.top -o water.tpr
