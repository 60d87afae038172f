# Dividing embedded rows into partitions, by KD splits or by nearest centroid, and choosing each partition's center.
# depends: embedding

include "partition/center.pyx"
include "partition/kd_split.pyx"
include "partition/kmeans_seeding.pyx"
include "partition/partitioners.pyx"
include "partition/voronoi.pyx"
