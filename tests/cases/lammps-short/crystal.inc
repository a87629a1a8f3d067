# A cool crystal, in which rounding grows slowly: a run that is cut has to stay close to one that is not.
units lj
atom_style atomic
atom_modify map array
lattice fcc 1.0 origin 0.25 0.25 0.25
region cell block 0 3 0 3 0 3
create_box 2 cell
create_atoms 1 box
mass * 1.0
pair_style lj/cut 2.0
pair_coeff * * 1.0 1.0
neigh_modify delay 0
velocity all create 0.2 4711 loop geom
thermo 50
