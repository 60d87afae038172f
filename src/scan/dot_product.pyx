# Integer dot products of codes, for the DOT quantizer.
#
# Without a dot product instruction, widening the products to 32 bits costs as much as computing them. So if
# HAS_INT16_SUMS, they are summed in 16 bits over a run of _RUN_WORDS code words, and widened once for each run. A lane
# holds two such sums: of the coordinates j with j % 4 < 2, and of the others. Both are exact at the end of a run:
#
# - The quantization step limits the norm of the codes in one sum to 181. By Cauchy-Schwarz, their dot product is then
#   at most 181**2 < 2**15 in magnitude.
# - A sum starts at minus what the rows' CODE_BIAS adds to it. Additions wrap, so any overflow before the end cancels.
#
# A query's codes are followed by these initial sums, 32 bits for each run. Without HAS_INT16_SUMS a row is one run.

cdef enum:
    _RUN_WORDS = 8
    _MAX_RUN_NORM = 178  # in steps; rounding the 32 coordinates of a sum adds at most sqrt(32) / 2 < 3


cdef inline Py_ssize_t _get_initial_sum_count(const _QuantizedRows* rows) noexcept nogil:
    return ceil_div(rows.word_count, _RUN_WORDS) if HAS_INT16_SUMS else 0


cdef inline Py_ssize_t _get_query_code_bytes(const _QuantizedRows* rows) noexcept nogil:
    """Return the size of one query's codes and initial sums."""
    if rows.has_int16_codes:  # they are written in whole vectors
        return round_up_to_lanes(2 * rows.word_count) * _HALF_WORD_BYTES
    return rows.word_count * _CODE_WORD_BYTES + _get_initial_sum_count(rows) * sizeof(uint32_t)


cdef inline Py_ssize_t _get_run_stop(Py_ssize_t start_word, Py_ssize_t word_count) noexcept nogil:
    return min(start_word + _RUN_WORDS, word_count) if HAS_INT16_SUMS else word_count


cdef inline i32v _start_run(i32v total, i32v initial_sums) noexcept nogil:
    return initial_sums if HAS_INT16_SUMS else total


cdef inline i32v _finish_run(i32v total, i32v sums) noexcept nogil:
    return i_add(total, i_widen_sums(sums)) if HAS_INT16_SUMS else sums


cdef inline float _compute_min_run_step(const _QuantizedRows* rows, const float* offsets) noexcept nogil:
    """Return the smallest quantization step at which the coordinates of every sum are within _MAX_RUN_NORM."""
    cdef Py_ssize_t word, j, lane_bit
    cdef f32v squares, max_squares = f_broadcast(0)
    for word from 0 <= word < rows.word_count by _RUN_WORDS:
        squares = f_broadcast(0)
        for j from word * _CODE_WORD_BYTES <= j < _get_run_stop(word, rows.word_count) * _CODE_WORD_BYTES by LANES:
            squares = f_accumulate(squares, f_load(offsets + j), True)
        squares = f_add(squares, f_swap_lanes(squares, 1))
        lane_bit = _HALF_WORD_BYTES
        while lane_bit < LANES:
            squares = f_add(squares, f_swap_lanes(squares, lane_bit))
            lane_bit *= 2
        max_squares = f_max(max_squares, squares)
    return sqrtf(f_reduce_max(max_squares)) * <float>(1.0 / _MAX_RUN_NORM)


cdef inline i32v _accumulate_dot(
    i32v sums, i32v first_halves, i32v second_halves, const uint8_t* query_word
) noexcept nogil:
    """Add the products of one code word of LANES rows with the same word of one query."""
    cdef i32v query_first_half = i_broadcast(read32(query_word))
    cdef i32v query_second_half = i_broadcast(read32(query_word + _HALF_WORD_BYTES))
    return i_dot(sums, first_halves, second_halves, query_first_half, query_second_half)


cdef inline void _write_initial_sums(const _QuantizedRows* rows, uint8_t* query_codes) noexcept nogil:
    """Append the negated sums of a row whose codes are all 0."""
    cdef uint32_t* initial_sums = <uint32_t*>(query_codes + rows.word_count * _CODE_WORD_BYTES)
    cdef i32v sums, zero_codes = i_broadcast(CODE_BIAS * 0x01010101U)
    cdef uint32_t lanes[LANES]
    cdef Py_ssize_t run, word
    for run in range(_get_initial_sum_count(rows)):
        sums = i_broadcast(0)
        for word in range(run * _RUN_WORDS, _get_run_stop(run * _RUN_WORDS, rows.word_count)):
            sums = _accumulate_dot(sums, zero_codes, zero_codes, query_codes + word * _CODE_WORD_BYTES)
        i_store(lanes, sums)
        initial_sums[run] = <uint16_t>-lanes[0] - (lanes[0] & 0xFFFF0000U)


cdef inline void _add_tile_products(
    i32v* totals, const uint8_t* codes, Py_ssize_t word_count, const uint8_t* query_codes, Py_ssize_t code_stride,
    Py_ssize_t query_count,
) noexcept nogil:
    """Add the dot products of a tile's `codes` with query q to the TILE_VECTORS `totals` from q * TILE_VECTORS on.

    `query_count` must be a compile-time constant, at most TILE_QUERIES.
    """
    cdef i32v sums[TILE_QUERIES][TILE_VECTORS]
    cdef i32v first_halves[TILE_VECTORS]
    cdef i32v second_halves[TILE_VECTORS]
    cdef const uint8_t* initial_sums = query_codes + word_count * _CODE_WORD_BYTES
    cdef const uint8_t* query_word
    cdef Py_ssize_t q, v, stop_word, word = 0
    while True:  # word_count >= 1, so both loops can test last
        for q in range(query_count):
            for v in range(TILE_VECTORS):
                sums[q][v] = _start_run(
                    totals[q * TILE_VECTORS + v], i_broadcast(read32(initial_sums + q * code_stride))
                )
        stop_word = _get_run_stop(word, word_count)
        while True:
            for v in range(TILE_VECTORS):
                first_halves[v] = i_load(codes + v * _WORD_GROUP_BYTES)
                second_halves[v] = i_load(codes + v * _WORD_GROUP_BYTES + _CODE_VECTOR_BYTES)
            for q in range(query_count):
                query_word = query_codes + q * code_stride + word * _CODE_WORD_BYTES
                for v in range(TILE_VECTORS):
                    sums[q][v] = _accumulate_dot(sums[q][v], first_halves[v], second_halves[v], query_word)
            codes += _TILE_WORD_BYTES
            word += 1
            if word == stop_word:
                break
        for q in range(query_count):
            for v in range(TILE_VECTORS):
                totals[q * TILE_VECTORS + v] = _finish_run(totals[q * TILE_VECTORS + v], sums[q][v])
        initial_sums += sizeof(uint32_t)
        if word == word_count:
            break


cdef inline void _add_int16_tile_products(
    i32v* totals, const uint8_t* codes, Py_ssize_t word_count, const uint8_t* query_codes, Py_ssize_t code_stride,
    Py_ssize_t query_count,
) noexcept nogil:
    """The counterpart of _add_tile_products for 16-bit codes."""
    cdef i32v row_pairs[TILE_VECTORS]
    cdef i32v query_pair
    cdef Py_ssize_t q, v, i, half, word = 0
    while True:  # word_count >= 1, so the test can come last
        for half in range(2):
            for v in range(TILE_VECTORS):
                row_pairs[v] = i_load(codes + v * _WORD_GROUP_BYTES + half * _CODE_VECTOR_BYTES)
            for q in range(query_count):
                query_pair = i_broadcast(
                    read32(query_codes + q * code_stride + word * _CODE_WORD_BYTES + half * _HALF_WORD_BYTES)
                )
                for v in range(TILE_VECTORS):
                    i = q * TILE_VECTORS + v
                    totals[i] = i_dot_int16(totals[i], row_pairs[v], query_pair)
        codes += _TILE_WORD_BYTES
        word += 1
        if word == word_count:
            break
