# Passes over the training rows that precede an index build: value ranges, duplicate detection and sampling.
# depends: core

include "dataset/column_ranges.pyx"
include "dataset/duplicates.pyx"
include "dataset/sampling.pyx"
include "dataset/moments.pyx"
