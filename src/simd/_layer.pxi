# SIMD wrappers (lanes.pxd, and one header for each instruction set) and the small helpers built on them.
# depends:

include "simd/helpers.pyx"
