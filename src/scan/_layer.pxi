# The quantized scan: a dense index that bounds the distance to every row from 8-bit codes or packed bits, optionally
# within inverted lists (IVF) that can be pruned whole. layout.pyx describes the data; scan_index.pyx is the interface.
# depends: search partition

include "scan/layout.pyx"
include "scan/rotation.pyx"
include "scan/bit_slicing.pyx"
include "scan/dot_product.pyx"
include "scan/quantizer.pyx"
include "scan/bounds.pyx"
include "scan/norm_buckets.pyx"
include "scan/build.pyx"
include "scan/surviving_tiles.pyx"
include "scan/binary_kernel.pyx"
include "scan/gather.pyx"
include "scan/cascade.pyx"
include "scan/list_scan.pyx"
include "scan/packet_scan.pyx"
include "scan/shared_refine.pyx"
include "scan/masked_lists.pyx"
include "scan/scan_index.pyx"
include "scan/cell_scan.pyx"
