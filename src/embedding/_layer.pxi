# Contractive embeddings and their projections: the coordinates in which an index computes lower bounds.
# depends: distance

include "embedding/linalg.pyx"
include "embedding/transforms.pyx"
include "embedding/row_reader.pyx"
include "embedding/filter_space.pyx"
