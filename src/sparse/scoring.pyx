# Term-at-a-time scoring of one segment. A row's score is an upper bound on the dot product of its embedding with the
# query's or, for L1, on their histogram intersection: the sum of the smaller weight in each term. If the query has no
# dense term, a row that shares no term with it scores exactly 0.

cdef enum:
    _DENSE_BLOCK_TERMS = 64  # dense terms in one 16-bit sum; each adds rounding error, so more would lose precision
    _MAX_DENSE_BLOCK_SUM = 32000  # leaves a margin for that rounding below 2**15
    _POSTINGS_PER_CACHE_LINE = CACHE_LINE_BYTES // 4
    _POSTING_PREFETCH_LINES = 8
    _POSTING_PREFETCH_DISTANCE = 2  # terms
    _POSTING_GROUP_SIZE = 4

cdef extern from *:
    enum:
        _ACCUMULATOR_VECTORS "(LANES == 16 ? 2 : 4)"  # vectors of byte codes that are summed in registers
        _ACCUMULATOR_ROWS "(LANES == 16 ? 128 : 16 * LANES)"  # the rows in those vectors

cdef struct _SparseQueryEmbedding:
    const int64_t* columns
    const float* weights
    Py_ssize_t term_count
    float relative_error  # of a float32 sum of `term_count` values, relative to the sum of their magnitudes
    bint uses_minimum  # in place of the product

cdef struct _PostingRange:
    # The posting list of one query term, and the query's weight for it.
    uint32_t start, stop
    float weight

cdef struct _QueryTerms:
    # The terms of one query that occur in one segment.
    _PostingRange* sparse_terms
    _PostingRange* dense_terms
    Py_ssize_t sparse_count, dense_count
    Py_ssize_t posting_count  # of the sparse terms

cdef struct _DenseTermBlock:
    const int8_t* codes[_DENSE_BLOCK_TERMS]
    uint32_t weights[_DENSE_BLOCK_TERMS]  # 16-bit fixed point, in both halves of the word
    uint32_t code_limits[_DENSE_BLOCK_TERMS]  # for `uses_minimum`: the query's weight as a code, stored likewise
    Py_ssize_t term_count
    float scale, error_margin  # a score is the 16-bit sum times `scale`, plus `error_margin`


cdef _QueryTerms _create_query_terms(Py_ssize_t max_term_count, Scratch scratch) except *:
    cdef _QueryTerms terms
    terms.sparse_terms = <_PostingRange*>scratch.allocate(max_term_count * sizeof(_PostingRange))
    terms.dense_terms = <_PostingRange*>scratch.allocate(max_term_count * sizeof(_PostingRange))
    return terms


cdef inline uint32_t _repeat_in_both_halves(uint32_t value) noexcept nogil:
    return value * 0x10001U


cdef void _prepare_dense_block(
    const _Segment* segment, const _SparseQueryEmbedding* query, const _PostingRange* terms, _DenseTermBlock* block
) noexcept nogil:
    """Convert the query's weights for `block.term_count` dense terms to fixed point."""
    cdef float max_scores[_DENSE_BLOCK_TERMS]  # what code 127 adds to a score
    cdef float largest_score = 1e-25  # not 0, because it is a divisor
    cdef float score_sum = 0, negative_sum = 0
    cdef float limit_fraction = 1, limit_margin = 0.0001  # of the code range
    cdef const uint32_t* header
    cdef Py_ssize_t j
    for j in range(block.term_count):
        header = segment.postings + terms[j].start
        block.codes[j] = segment.dense_codes + header[0] * segment.dense_code_stride
        max_scores[j] = bits_to_float(header[1])
        if query.uses_minimum:
            limit_fraction = min(terms[j].weight, max_scores[j]) / max_scores[j] + limit_margin
            block.code_limits[j] = _repeat_in_both_halves(<uint32_t>(<double>limit_fraction * (_MAX_DENSE_CODE << 8)))
        else:
            max_scores[j] *= terms[j].weight
        score_sum += fabsf(max_scores[j]) * limit_fraction
        largest_score = max(largest_score, fabsf(max_scores[j]))
        negative_sum -= min(max_scores[j], <float>0)

    cdef float units_per_score = <double>_MAX_DENSE_BLOCK_SUM / max(score_sum, largest_score)
    cdef int weight, int16_limit = 1 << 15
    for j in range(block.term_count):
        weight = <int>(<double>max_scores[j] * units_per_score + (int16_limit + 0.5)) - int16_limit  # to nearest
        block.weights[j] = _repeat_in_both_halves(<uint16_t>weight)
    block.scale = (_MAX_DENSE_CODE + 1) / (<double>_MAX_DENSE_CODE * units_per_score)
    # Each term adds up to 1.5 units of rounding error. A code is read as the high byte of 16 bits, with the adjacent
    # code as the low byte, so it overstates its weight by 0 to 2.25 steps. That is safe if the query's weight is
    # positive, and the margin covers it if the weight is negative.
    cdef double rounding_units = 1.5 * block.term_count + 1 + <double>int16_limit * query.relative_error
    cdef double max_overstated_steps = 2.3
    block.error_margin = block.scale * rounding_units + negative_sum * max_overstated_steps / _MAX_DENSE_CODE


cdef inline void _accumulate_dense_block(
    const _DenseTermBlock* block, Py_ssize_t row_count, bint uses_minimum, bint is_first_block, float* scores
) noexcept nogil:
    """Add the block's terms to `scores` or, with `is_first_block`, overwrite them."""
    cdef i32v even_sums[_ACCUMULATOR_VECTORS]  # of bytes 0 and 2 of each lane
    cdef i32v odd_sums[_ACCUMULATOR_VECTORS]  # of bytes 1 and 3
    cdef f32v byte_sums[4]  # in the high 16 bits, so times 2**16
    cdef f32v addend, error_margin = f_broadcast(block.error_margin), scale = f_broadcast(block.scale / 65536)
    cdef i32v even_codes, odd_codes, weight, high_half_mask = i_broadcast(0xFFFF0000U)
    cdef const int8_t* codes
    cdef Py_ssize_t j, v, offset, byte_index, start_row
    cdef float* target
    for start_row from 0 <= start_row < row_count by _ACCUMULATOR_ROWS:
        for v in range(_ACCUMULATOR_VECTORS):
            even_sums[v] = i_broadcast(0)
            odd_sums[v] = i_broadcast(0)
        for j in range(block.term_count):
            codes = block.codes[j] + start_row
            weight = i_broadcast(block.weights[j])
            for offset from 0 <= offset < _ACCUMULATOR_ROWS by CACHE_LINE_BYTES:
                prefetch(codes + 2 * CACHE_LINE_BYTES + offset)
            for v in range(_ACCUMULATOR_VECTORS):
                odd_codes = i_load(codes + 4 * LANES * v)
                even_codes = i_shift_left(odd_codes, 8)
                if uses_minimum:
                    even_codes = i_min_int16(even_codes, i_broadcast(block.code_limits[j]))
                    odd_codes = i_min_int16(odd_codes, i_broadcast(block.code_limits[j]))
                even_sums[v] = i_add_mulhrs(even_sums[v], even_codes, weight)
                odd_sums[v] = i_add_mulhrs(odd_sums[v], odd_codes, weight)
        for v in range(_ACCUMULATOR_VECTORS):
            byte_sums[0] = i_to_float(i_shift_left(even_sums[v], 16))
            byte_sums[1] = i_to_float(i_shift_left(odd_sums[v], 16))
            byte_sums[2] = i_to_float(i_and(even_sums[v], high_half_mask))
            byte_sums[3] = i_to_float(i_and(odd_sums[v], high_half_mask))
            for byte_index in range(4):
                target = scores + start_row + (4 * v + byte_index) * LANES
                addend = error_margin if is_first_block else f_add(error_margin, f_load(target))
                f_store(target, f_fma(byte_sums[byte_index], scale, addend))


cdef void _score_dense_terms(
    const _Segment* segment, const _SparseQueryEmbedding* query, const _QueryTerms* terms, float* scores
) noexcept nogil:
    cdef _DenseTermBlock block
    cdef Py_ssize_t start, dense_count = terms.dense_count
    for start from 0 <= start < dense_count by _DENSE_BLOCK_TERMS:
        block.term_count = min(dense_count - start, <Py_ssize_t>_DENSE_BLOCK_TERMS)
        _prepare_dense_block(segment, query, terms.dense_terms + start, &block)
        if query.uses_minimum:
            _accumulate_dense_block(&block, segment.row_count, True, start == 0, scores)
        else:
            _accumulate_dense_block(&block, segment.row_count, False, start == 0, scores)


cdef inline float _compute_contribution(
    const uint32_t* posting, float query_weight, float relative_error, bint uses_minimum, bint may_be_negative
) noexcept nogil:
    # Each contribution is raised by its part of the sum's rounding error. A negative one is moved toward zero instead,
    # and also by the amount that its posting overstates.
    cdef float round_up_factor = 1 + relative_error
    cdef float weight = query_weight * round_up_factor
    cdef float negative_factor = (1 - _POSTING_ERROR) * (1 - relative_error) / round_up_factor
    if uses_minimum:
        return min(bits_to_float(posting[0]) * round_up_factor, weight)
    cdef float contribution = bits_to_float(posting[0]) * weight
    return max(contribution, contribution * negative_factor) if may_be_negative else contribution


cdef inline uint32_t _get_posting_row(const uint32_t* posting) noexcept nogil:
    # `volatile` forces a second load, which is faster than a move from the register that holds the weight.
    return (<const volatile uint32_t*>posting)[0] & _POSTING_ROW_MASK


cdef inline void _accumulate_posting_group(
    const uint32_t* postings, Py_ssize_t count, float query_weight, float relative_error, bint uses_minimum,
    bint may_be_negative, float* scores,
) noexcept nogil:
    """Add `count` postings, a compile-time constant. All are read first, so that no read waits for a store."""
    cdef float addends[_POSTING_GROUP_SIZE]
    cdef uint32_t rows[_POSTING_GROUP_SIZE]
    cdef Py_ssize_t i
    for i in range(count):
        addends[i] = _compute_contribution(postings + i, query_weight, relative_error, uses_minimum, may_be_negative)
        rows[i] = _get_posting_row(postings + i)
    for i in range(count):
        scores[rows[i]] += addends[i]


cdef inline void _accumulate_postings(
    const uint32_t* postings, _PostingRange term, float relative_error, bint uses_minimum, bint may_be_negative,
    float* scores,
) noexcept nogil:
    cdef Py_ssize_t i, remainder_start = term.stop - (term.stop - term.start) % _POSTING_GROUP_SIZE
    for i from term.start <= i < remainder_start by _POSTING_GROUP_SIZE:
        _accumulate_posting_group(
            postings + i, _POSTING_GROUP_SIZE, term.weight, relative_error, uses_minimum, may_be_negative, scores
        )
    for i in range(remainder_start, term.stop):
        _accumulate_posting_group(postings + i, 1, term.weight, relative_error, uses_minimum, may_be_negative, scores)


cdef inline void _prefetch_postings(const _Segment* segment, _PostingRange term) noexcept nogil:
    cdef Py_ssize_t line, offset
    for line in range(_POSTING_PREFETCH_LINES):  # _lookup_postings has prefetched the first line
        offset = term.start + (line + 1) * _POSTINGS_PER_CACHE_LINE
        prefetch(segment.postings + min(offset, <Py_ssize_t>term.stop))


cdef void _score_sparse_terms(
    const _Segment* segment, const _SparseQueryEmbedding* query, const _QueryTerms* terms, float* scores
) noexcept nogil:
    cdef Py_ssize_t j, last_term = terms.sparse_count - 1
    cdef _PostingRange term
    for j in range(terms.sparse_count):
        term = terms.sparse_terms[j]
        _prefetch_postings(segment, terms.sparse_terms[min(j + _POSTING_PREFETCH_DISTANCE, last_term)])
        if query.uses_minimum:
            _accumulate_postings(segment.postings, term, query.relative_error, True, False, scores)
        elif segment.has_negative_weights or term.weight < 0:
            _accumulate_postings(segment.postings, term, query.relative_error, False, True, scores)
        else:
            _accumulate_postings(segment.postings, term, query.relative_error, False, False, scores)


cdef void _prefetch_term_offsets(const _Segment* segment, const _SparseQueryEmbedding* query) noexcept nogil:
    cdef Py_ssize_t j, term
    for j in range(query.term_count):
        term = query.columns[j]
        if segment.slot_columns != NULL:
            term = _hash_column(segment, query.columns[j])
            prefetch(segment.slot_columns + term)
        prefetch(segment.term_offsets + term)


cdef void _lookup_postings(_Segment segment, _SparseQueryEmbedding query, _QueryTerms* terms) noexcept nogil:
    """Sort the query's terms into dense and sparse ones without a branch, and drop those that no row has."""
    cdef Py_ssize_t j, term, sparse_count = 0, dense_count = 0, posting_count = 0
    cdef uint32_t tagged_offset
    cdef _PostingRange posting_range
    for j in range(query.term_count):
        term = _find_term(&segment, query.columns[j])
        tagged_offset = segment.term_offsets[term]
        posting_range = _PostingRange(tagged_offset >> 1, segment.term_offsets[term + 1] >> 1, query.weights[j])
        prefetch(segment.postings + posting_range.start)
        terms.sparse_terms[sparse_count] = posting_range
        terms.dense_terms[dense_count] = posting_range
        dense_count += tagged_offset & 1
        sparse_count += (posting_range.stop > posting_range.start) & ~tagged_offset
        posting_count += posting_range.stop - posting_range.start
    terms.sparse_count = sparse_count
    terms.dense_count = dense_count
    terms.posting_count = posting_count - _DENSE_HEADER_WORDS * dense_count


cdef inline _PostingRange _pop_longest_term(_QueryTerms* terms) noexcept nogil:
    """Remove and return the sparse term with the most postings. There must be one."""
    cdef _PostingRange* sparse_terms = terms.sparse_terms
    cdef uint64_t length, max_key = 0  # a length above an index, which needs no branch
    cdef Py_ssize_t j
    for j in range(terms.sparse_count):
        length = sparse_terms[j].stop - sparse_terms[j].start
        max_key = max(max_key, (length << 32) | j)
    cdef _PostingRange longest_term = sparse_terms[<uint32_t>max_key]
    terms.sparse_count -= 1
    terms.posting_count -= longest_term.stop - longest_term.start
    sparse_terms[<uint32_t>max_key] = sparse_terms[terms.sparse_count]
    return longest_term


cdef Py_ssize_t _accumulate_scores(
    const _Segment* segment, const _SparseQueryEmbedding* query, const _QueryTerms* terms, float* scores
) noexcept nogil:
    """Score the segment. `scores` must be all zeros. Return the work done, in approximate nanoseconds."""
    _score_dense_terms(segment, query, terms, scores)
    _score_sparse_terms(segment, query, terms, scores)
    cdef Py_ssize_t vector_count = segment.row_count * (4 + terms.dense_count) // (4 * LANES)
    return terms.posting_count + vector_count + 4 * query.term_count
