# The scan's data structures: the quantized rows, a quantized query, and the workspace of one chunk of queries.
#
# Rows are stored in inverted lists, and each list starts a new tile of TILE_ROWS = TILE_VECTORS * LANES rows. Within a
# tile, codes are interleaved in 8-byte words, so that the micro-kernel reads memory in order with one row in each lane.
#
#   codes     | tile 0 | tile 1 | tile 2 | tile 3 | tile 4 | ...
#             |<------- list 0 ------->|<--- list 1 ---->|         the last tile of a list is padded
#
#   a tile    | word 0 | word 1 | ... | word (word_count - 1) |     word w holds coordinates 8w to 8w + 7
#
#   a word    | rows 0 to LANES - 1 | next LANES rows | ...         TILE_VECTORS groups of two vectors
#
#   a group   |<------- first vector ------->|<------ second vector ------->|
#       DOT   | row 0     | row 1     | ...  | row 0     | row 1     | ...  |
#             | bytes 0-3 | bytes 0-3 |      | bytes 4-7 | bytes 4-7 |      |
#       SAD   LANES slots of 8 bytes; row r of the group is in slot SAD_SLOT(r)
#
# The BITS quantizer transposes several tiles into one block instead; see bit_slicing.pyx.
#
# `row_corrections` holds two arrays of TILE_ROWS floats for each tile. They turn integer totals into lower bounds:
#
#             | first array          | second array: the row offset, which is added to the bound |
#       DOT   | quantization step    | squared norm, rounded down                                |
#       SAD   | clipped sum          | minus the quantization error                              |
#       BITS  | number of set bits   | one step if the number of clear bits is odd, else 0       |

cdef enum:
    _CODE_WORD_BYTES = 8
    _HALF_WORD_BYTES = 4
    _CODE_VECTOR_BYTES = _HALF_WORD_BYTES * LANES
    _WORD_GROUP_BYTES = _CODE_WORD_BYTES * LANES  # one word of LANES rows
    _TILE_WORD_BYTES = _CODE_WORD_BYTES * TILE_ROWS  # one word of all rows of a tile
    _TILE_CORRECTION_COUNT = 2 * TILE_ROWS
    _MAX_PASS_TILES = 128  # tiles in one call of the micro-kernel
    _MAX_PACKET_PASS_TILES = 512  # the same for a packet
    _PAIR_BATCH_SIZE = 64  # (tile, query) pairs whose rows a packet scan bounds together

cdef enum _QuantizerKind:  # bounds.pyx derives the bound of each
    _DOT  # L2: 8-bit codes, compared by dot product
    _SAD  # L1: 8-bit codes, compared by sum of absolute differences
    _BITS  # two-valued coordinates: one bit each, compared by Hamming distance

cdef struct _InvertedList:
    # Consecutive storage positions whose rows are quantized relative to one center.
    Py_ssize_t start_position, row_count, first_tile
    float list_radius  # of a ball around the center that contains all rows
    float max_residual_norm  # the most that a projection discarded of any row
    float quantization_step  # SAD, BITS: the reduced distance of one code unit
    float max_norm  # DOT: the largest |x| / step
    float max_clipped_sum  # SAD
    float max_quantization_error  # DOT: the largest |x - x'| / step. SAD: the largest |x - x'|

cdef struct _NormBucket:
    # What the rows of one tile have in common; see norm_buckets.pyx.
    float quantization_step
    float min_row_offset, max_row_offset
    float max_norm  # the largest |x| / step
    float norm_lower_bound  # at most every |x|

cdef struct _QuantizedRows:
    _QuantizerKind quantizer
    Py_ssize_t dims
    Py_ssize_t word_count  # 8-byte words of `codes` for each row
    Py_ssize_t tiles_per_block  # tiles that are stored and scanned as a unit: 1, except for BITS
    bint is_l2
    bint has_int16_codes  # DOT: a word holds 4 codes without bias; see search/int16_codes.pyx
    const float* random_signs  # NULL without rotation; see rotation.pyx
    float max_code  # codes range from -max_code to max_code, before any bias
    float round_down_factor  # 1 minus a margin for the float32 rounding of a norm
    float round_up_factor  # its reciprocal
    _InvertedList* lists
    double* centers
    bint has_shared_center  # all lists use the first center and step, so a query is quantized only once
    float* boxes  # for each list, the minimum and the maximum offset in each coordinate; or NULL
    uint8_t* codes
    float* row_corrections
    float* row_norms  # DOT: |x| / step, indexed by tile * TILE_ROWS + row
    _NormBucket* norm_buckets  # one for each tile, or NULL

cdef struct _QuantizedQuery:
    # A query, quantized for one list. A row's lower bound is `offset` plus the result of the micro-kernel.
    float norm, quantization_error  # DOT: |q| and |q - q'|, in the query's steps
    uint32_t bias_total  # DOT: what the rows' CODE_BIAS adds to an integer total; see also dot_product.pyx
    uint32_t initial_total  # DOT: the accumulator's first value, which cancels that bias and adds the error terms
    Py_ssize_t set_bit_count  # BITS
    float scale  # of an integer total
    float clipped_sum  # SAD
    float offset
    float bound_width  # DOT: upper bound minus lower bound, for each unit of the row's step
    float kernel_threshold  # DOT: the pruning threshold minus `offset`. Otherwise a limit on the integer total
    QueryState* state

cdef struct _ScanQueryState:
    # The scan's part of a query's state, at QueryState.index_state. surviving_tiles.pyx explains the upper bounds.
    float* upper_bounds
    Py_ssize_t upper_bound_count  # a multiple of TILE_ROWS
    Py_ssize_t next_slot_group  # the TILE_ROWS slots that the next surviving tile updates
    Py_ssize_t new_upper_bound_count  # upper bounds within the threshold since its last update
    Py_ssize_t upper_bound_update_interval  # more new ones than this trigger an update
    float assigned_center_distance  # at least the distance to the center of the query's assigned list

cdef struct _SurvivingTiles:
    # For one query, the tiles of one pass in which at least one row passed the filter.
    float results[(_MAX_PASS_TILES + 1) * TILE_ROWS]  # of the micro-kernel: bounds for DOT, else integer totals
    int32_t tiles[_MAX_PASS_TILES + MAX_LANES - 1]  # with `count`, a whole number of cache lines
    int32_t count

cdef struct _QuantizedQueryLanes:
    # Up to LANES queries of a packet, one in each lane. The first five arrays are derived from _QuantizedQuery.
    uint32_t initial_total[LANES]
    float scale[LANES]
    float scaled_error[LANES]  # scale * quantization_error
    float offset[LANES]
    float bound_width[LANES]
    float norm_upper_bound[LANES]  # at least |q|
    float threshold[LANES]
    float* upper_bounds  # effective_k vectors: each lane's smallest upper bounds, in ascending order
    QueryState* states
    Py_ssize_t query_count, code_stride
    const uint8_t* codes  # query by query, not interleaved

cdef struct _ScanPacketWorkspace:
    # See packet_scan.pyx.
    uint32_t max_totals[_MAX_PACKET_PASS_TILES * TILE_ROWS]  # for each tile and each query of the packet
    float tile_lower_bounds[_MAX_PACKET_PASS_TILES * LANES]  # for each of `surviving_tiles`
    float tile_upper_bounds[(_MAX_PACKET_PASS_TILES + INSERT_BATCH_SIZE) * LANES]
    float row_lower_bounds[_PAIR_BATCH_SIZE * TILE_ROWS]  # for one batch of `pairs`
    uint32_t surviving_rows[(_PAIR_BATCH_SIZE + 1) * TILE_ROWS]  # indexes into `row_lower_bounds`
    uint32_t pairs[(_MAX_PACKET_PASS_TILES + 1) * LANES]  # tile * LANES + lane
    uint32_t surviving_tiles[_MAX_PACKET_PASS_TILES]  # within the threshold of at least one lane
    const _QuantizedRows* rows
    _InvertedList merged_list  # all lists as one; their tiles are contiguous
    uint8_t* packet_codes  # the queries of each packet, interleaved as a tile
    _QuantizedQueryLanes* query_lanes

cdef struct _BlockSchedule:
    # The deferred candidates of a query group, in blocks of BLOCK_ROWS rows; see shared_refine.pyx.
    uint32_t* block_slots  # by storage position: the row's index in `positions`, or 2**32 - 1
    int32_t* positions
    Py_ssize_t position_count
    uint64_t* row_masks  # for each block and each query, one bit for each row that the query refines
    Py_ssize_t max_block_count
    DistanceBlock* block

cdef struct _MaskedListScan:
    # See masked_lists.pyx.
    MaskedScan* scan
    const _QuantizedRows* rows
    bint has_ball_bounds
    float* offsets  # temporary: a query minus the center of a list
    Py_ssize_t* original_indices  # in their group, of the queries that take the quantized scan instead

cdef struct _ScanWorkspace:
    _QuantizedQuery* queries
    uint8_t* query_codes
    Py_ssize_t code_stride  # bytes of `query_codes` for each query
    float* offsets  # temporary: queries minus a center
    _SurvivingTiles* survivors  # for each query of one micro-kernel call
    Py_ssize_t* deferred_counts  # for each query; see shared_refine.pyx
    _BlockSchedule* block_schedule  # NULL until first used
    RowStripe stripe  # the lists to search
    _ScanPacketWorkspace* packets  # NULL if packets are not used
    _MaskedListScan* masked_scan  # NULL until first used
    _CellWorkspace* cells  # NULL except in a CellScanIndex; see cell_scan.pyx
    _CascadeWorkspace* cascade  # NULL without full codes; see cascade.pyx
    Py_ssize_t group_size  # the most queries in a group


cdef inline _ScanQueryState* _get_scan_state(const QueryState* state) noexcept nogil:
    return <_ScanQueryState*>state.index_state


cdef inline double* _get_list_center(const _QuantizedRows* rows, Py_ssize_t list_index) noexcept nogil:
    return rows.centers + (0 if rows.has_shared_center else list_index) * round_up_to_lanes(rows.dims)


cdef inline float* _get_list_box(const _QuantizedRows* rows, Py_ssize_t list_index) noexcept nogil:
    """Return the list's minimum offsets. Its maximum offsets follow at `round_up_to_lanes(rows.dims)`."""
    return rows.boxes + 2 * list_index * round_up_to_lanes(rows.dims)


cdef inline uint8_t* _get_tile_codes(const _QuantizedRows* rows, Py_ssize_t tile) noexcept nogil:
    return rows.codes + tile * rows.word_count * _TILE_WORD_BYTES


cdef inline float* _get_tile_corrections(const _QuantizedRows* rows, Py_ssize_t tile) noexcept nogil:
    return rows.row_corrections + tile * _TILE_CORRECTION_COUNT


cdef inline Py_ssize_t _get_dot_code_offset(Py_ssize_t row_in_tile) noexcept nogil:
    """DOT: return the byte offset of a row's first four codes within its tile."""
    return row_in_tile // LANES * _WORD_GROUP_BYTES + row_in_tile % LANES * _HALF_WORD_BYTES


cdef inline Py_ssize_t _get_code_offset(const _QuantizedRows* rows, Py_ssize_t row_in_tile) noexcept nogil:
    """DOT, SAD: return the offset of a row's first code in its tile."""
    if rows.quantizer == _SAD:
        return row_in_tile // LANES * _WORD_GROUP_BYTES + _CODE_WORD_BYTES * SAD_SLOT(row_in_tile % LANES)
    return _get_dot_code_offset(row_in_tile)


cdef inline Py_ssize_t _get_second_half_offset(const _QuantizedRows* rows) noexcept nogil:
    """DOT, SAD: return the offset from the first half of a row's code word to the second."""
    return _HALF_WORD_BYTES if rows.quantizer == _SAD else _CODE_VECTOR_BYTES


cdef inline uint8_t* _get_row_codes(const _QuantizedRows* rows, size_t row) noexcept nogil:
    """DOT, SAD: return the first code of `row`, which counts from the start of tile 0."""
    return _get_tile_codes(rows, row // TILE_ROWS) + _get_code_offset(rows, row % TILE_ROWS)


cdef inline void _interleave_codes(
    const _QuantizedRows* rows, const uint8_t* row_codes, uint8_t* tile_codes, Py_ssize_t row_in_tile
) noexcept nogil:
    """DOT, SAD: copy the contiguous codes of one row into its lane of a tile."""
    cdef Py_ssize_t word, second_half_offset = _get_second_half_offset(rows), word_count = rows.word_count
    cdef const uint8_t* source
    cdef uint8_t* target
    tile_codes += _get_code_offset(rows, row_in_tile)
    for word in range(word_count):
        source = row_codes + word * _CODE_WORD_BYTES
        target = tile_codes + word * _TILE_WORD_BYTES
        memcpy(target, source, _HALF_WORD_BYTES)
        memcpy(target + second_half_offset, source + _HALF_WORD_BYTES, _HALF_WORD_BYTES)
