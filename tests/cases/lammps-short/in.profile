# Binning in reduced units rounds the positions, and a resume bins once more than a run that goes on.
include crystal.inc
fix move all nve
variable e equal pe
compute slabs all chunk/atom bin/1d z lower 0.25 units reduced
fix profile all ave/chunk 5 4 20 slabs vx file profile.txt
fix instant all ave/chunk 1 1 20 slabs vy file instant.txt
fix running all ave/time 5 4 20 v_e ave running file running.txt
run 400
