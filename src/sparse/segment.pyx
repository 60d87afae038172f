# A segment is the inverted index of the embeddings of a range of rows, whose scores fit in the inner caches.
#
# A sparse term has a posting list. A posting is the weight as a float32 whose low _POSTING_ROW_BITS bits hold the row.
# It is rounded away from zero, so its magnitude exceeds the weight's by a fraction of at most _POSTING_ERROR.
#
# A dense term has one signed byte for every row instead: the weight, rounded up in steps of max_weight / 127. Its
# posting list holds only a header of two words: the index of that byte column, and max_weight.

cdef enum:
    _POSTING_ROW_BITS = 14
    _POSTING_ROW_MASK = (1 << _POSTING_ROW_BITS) - 1
    _SEGMENT_ROW_MULTIPLE = 256  # arrays with one element for each row are padded to a multiple of this
    _DENSE_HEADER_WORDS = 2
    _MAX_DENSE_CODE = 127
    _MIN_DENSE_TERM_ROWS = 32
    _MIN_TERM_SLOT_COUNT = 64
    _MIN_HASHED_COLUMN_COUNT = 1024

cdef float _POSTING_ERROR = 2.0 ** -9
cdef float _MIN_POSTING_WEIGHT = 2.0 ** -80  # so that the row bits never make a subnormal number

cdef struct _Segment:
    Py_ssize_t start_position, row_count
    Py_ssize_t first_block_index  # see sorted_block.pyx
    # A term is a column or, if columns far outnumber stored values, the column's slot in this hash table, which uses
    # linear probing and marks free slots with -1.
    const int64_t* slot_columns  # or NULL
    Py_ssize_t term_count
    const uint32_t* term_offsets  # for each term: twice the offset of its posting list, plus 1 if the term is dense
    const uint32_t* postings
    const int8_t* dense_codes
    Py_ssize_t dense_code_stride
    const float* norms  # of each row's embedding
    float min_norm
    bint has_negative_weights
    bint has_exact_sums  # in every row; see _has_exact_sums

cdef struct _DenseTerm:
    # During the build: the temporary postings of a dense term.
    uint32_t term, start, posting_count


cdef inline Py_ssize_t _pad_row_count(Py_ssize_t row_count) noexcept nogil:
    return ceil_div(row_count, _SEGMENT_ROW_MULTIPLE) * _SEGMENT_ROW_MULTIPLE


cdef inline Py_ssize_t _hash_column(const _Segment* segment, int64_t column) noexcept nogil:
    return (mix_hash64(column) >> 32) & (segment.term_count - 1)


cdef inline Py_ssize_t _find_term(const _Segment* segment, int64_t column) noexcept nogil:
    """A column that no row has maps to a free slot, whose posting list is empty."""
    if segment.slot_columns == NULL:
        return column
    cdef Py_ssize_t slot = _hash_column(segment, column)
    while (segment.slot_columns[slot] != column) & (segment.slot_columns[slot] >= 0):
        slot = (slot + 1) & (segment.term_count - 1)
    return slot


cdef int64_t* _resize_term_table(_Segment* segment, Py_ssize_t slot_count, Scratch scratch) except NULL nogil:
    """Rehash into `slot_count` slots, a power of two, and return the new table."""
    cdef const int64_t* old_columns = segment.slot_columns
    cdef Py_ssize_t slot, old_slot_count = segment.term_count
    cdef int64_t* slot_columns = <int64_t*>scratch.allocate(slot_count * sizeof(int64_t))
    memset(slot_columns, 0xFF, slot_count * sizeof(int64_t))
    segment.slot_columns = slot_columns
    segment.term_count = slot_count
    for slot in range(old_slot_count):
        if old_columns[slot] >= 0:
            slot_columns[_find_term(segment, old_columns[slot])] = old_columns[slot]
    return slot_columns


cdef int _build_term_table(
    _Segment* segment, const _CsrMatrix* rows, const int32_t* row_ids, Scratch scratch
) except -1 nogil:
    """Hash the columns of the segment's rows into a table in `scratch` that is at most half full."""
    cdef Py_ssize_t i, offset, slot, used_count = 0
    cdef int64_t column
    segment.term_count = 0
    cdef int64_t* slot_columns = _resize_term_table(segment, _MIN_TERM_SLOT_COUNT, scratch)
    for i in range(segment.row_count):
        for offset in range(rows.row_offsets[row_ids[i]], rows.row_offsets[row_ids[i] + 1]):
            column = _get_csr_column(rows, offset)
            slot = _find_term(segment, column)
            used_count += slot_columns[slot] < 0
            slot_columns[slot] = column
            if 2 * used_count > segment.term_count:
                slot_columns = _resize_term_table(segment, 2 * segment.term_count, scratch)
    return 0


cdef void _count_postings(_Segment segment, _CsrMatrix rows, const int32_t* row_ids, uint32_t* counts) noexcept nogil:
    cdef Py_ssize_t i, offset
    for i in range(segment.row_count):
        for offset in range(rows.row_offsets[row_ids[i]], rows.row_offsets[row_ids[i] + 1]):
            counts[_find_term(&segment, _get_csr_column(&rows, offset))] += 1


cdef Py_ssize_t _assign_posting_offsets(
    const _Segment* segment, uint32_t* cursors, uint32_t* term_offsets, uint32_t min_dense_rows,
    uint32_t posting_capacity, _DenseTerm* dense_terms,
) noexcept nogil:
    """Replace each term's posting count in `cursors` by its write offset, and return the number of dense terms.

    The temporary postings of dense terms are allocated downward from `posting_capacity`.
    """
    cdef Py_ssize_t term, dense_count = 0
    cdef uint32_t posting_count, start = 0, dense_start = posting_capacity
    for term in range(segment.term_count):
        posting_count = cursors[term]
        if posting_count < min_dense_rows:
            term_offsets[term] = 2 * start
            cursors[term] = start
            start += posting_count
        else:
            dense_start -= posting_count
            term_offsets[term] = 2 * start + 1
            cursors[term] = dense_start
            dense_terms[dense_count] = _DenseTerm(term, dense_start, posting_count)
            start += _DENSE_HEADER_WORDS
            dense_count += 1
    term_offsets[segment.term_count] = 2 * start
    return dense_count


cdef inline void _prefetch_cursors(
    const _Segment* segment, const _SparseVector* vector, const uint32_t* cursors
) noexcept nogil:
    cdef Py_ssize_t j
    if segment.slot_columns == NULL:
        for j in range(vector.term_count):
            prefetch(cursors + vector.columns[j])


cdef bint _append_row_postings(
    _Segment segment, _SparseVector vector, float* weights, uint32_t row, uint32_t* cursors, uint32_t* postings
) noexcept nogil:
    """Append a posting for each term of `vector`, and return whether a weight is negative.

    Overwrites `weights` and `vector.columns`.
    """
    cdef uint32_t* words = <uint32_t*>weights
    cdef uint32_t magnitude, cursor, sign_mask = 0x80000000U, combined_bits = 0
    cdef Py_ssize_t j, term
    for j in range(vector.term_count):
        magnitude = max(words[j] & ~sign_mask, float_to_bits(_MIN_POSTING_WEIGHT))
        # Round up to the nearest value whose low bits equal `row`.
        magnitude = ((magnitude + _POSTING_ROW_MASK - row) & ~<uint32_t>_POSTING_ROW_MASK) | row
        combined_bits |= words[j]
        words[j] = (words[j] & sign_mask) | magnitude
    # The stores have a loop of their own, so that their cache misses overlap.
    for j in range(vector.term_count):
        term = _find_term(&segment, vector.columns[j])
        cursor = cursors[term]
        prefetch(postings + cursor)
        vector.columns[j] = cursor
        cursors[term] = cursor + 1
    for j in range(vector.term_count):
        postings[vector.columns[j]] = words[j]
    return (combined_bits & sign_mask) != 0


cdef inline uint32_t _get_dense_code_offset(uint32_t row) noexcept nogil:
    """Byte b of lane i holds row b * LANES + i of each 4 * LANES rows, so unpacking the bytes gives rows in order."""
    return (row & -(4 * LANES)) | ((row & (LANES - 1)) * 4) | ((row // LANES) & 3)


cdef float _quantize_dense_term(const uint32_t* postings, Py_ssize_t posting_count, int8_t* codes) noexcept nogil:
    """Write the code of each posting's row, and return max_weight, the weight that code 127 represents."""
    cdef uint32_t max_magnitude_bits = 0
    cdef Py_ssize_t i
    for i in range(posting_count):
        max_magnitude_bits = max(max_magnitude_bits, postings[i] & 0x7FFFFFFFU)
    cdef float max_scaled_weight = 126.99  # below _MAX_DENSE_CODE, so that rounding up cannot exceed it
    cdef float inverse_step = max_scaled_weight / bits_to_float(max_magnitude_bits)
    cdef float scaled_weight, round_down_factor = 1 - _POSTING_ERROR
    cdef int code
    for i in range(posting_count):
        scaled_weight = bits_to_float(postings[i]) * inverse_step
        scaled_weight = max(scaled_weight, scaled_weight * round_down_factor)  # a negative posting may be too low
        code = <int>(scaled_weight + <float>(_MAX_DENSE_CODE + 1)) - _MAX_DENSE_CODE  # floor + 1, for either sign
        codes[_get_dense_code_offset(postings[i] & _POSTING_ROW_MASK)] = <int8_t>code
    return _MAX_DENSE_CODE / inverse_step


cdef const void* _copy_to_buffer(const void* source, Py_ssize_t size_bytes, BufferOwner buffers) except NULL:
    cdef void* copy = buffers.allocate(size_bytes)
    with nogil:
        memcpy(copy, source, size_bytes)
    return copy


cdef int _build_dense_terms(
    _Segment* segment, const _DenseTerm* dense_terms, Py_ssize_t dense_count, uint32_t* postings, BufferOwner buffers
) except -1:
    """Convert the temporary postings of each dense term to a byte column, and write its header to `postings`."""
    # The stride is not a power of two, at which the columns would compete for the same cache sets.
    cdef Py_ssize_t i, stride = _pad_row_count(segment.row_count) | CACHE_LINE_BYTES
    cdef int8_t* codes = <int8_t*>buffers.allocate(dense_count * stride + _SEGMENT_ROW_MULTIPLE)
    cdef uint32_t* header
    cdef float max_weight
    with nogil:
        for i in range(dense_count):
            memset(codes + i * stride, 0, stride)
            max_weight = _quantize_dense_term(
                postings + dense_terms[i].start, dense_terms[i].posting_count, codes + i * stride
            )
            header = postings + segment.term_offsets[dense_terms[i].term] // 2
            header[0] = i
            header[1] = float_to_bits(max_weight)
    segment.dense_codes = codes
    segment.dense_code_stride = stride
    return 0


cdef int _build_segment(
    _Segment* segment, const _SparseMetricParams* metric, const _CsrMatrix* rows, const int32_t* row_ids,
    int64_t column_count, double* reduced_norms, BufferOwner buffers,
) except -1:
    """Index the rows `row_ids[:segment.row_count]`, and write their `reduced_norms`."""
    cdef Scratch scratch = Scratch()
    cdef Py_ssize_t i, dense_count, value_count = 0, max_row_terms = 0
    for i in range(segment.row_count):
        value_count += _get_term_count(rows, row_ids[i])
        max_row_terms = max(max_row_terms, _get_term_count(rows, row_ids[i]))
    segment.slot_columns = NULL
    segment.term_count = column_count
    segment.min_norm = INFINITY
    segment.has_negative_weights = False
    segment.has_exact_sums = True
    if column_count > 2 * value_count + _MIN_HASHED_COLUMN_COUNT:
        with nogil:
            _build_term_table(segment, rows, row_ids, scratch)
        segment.slot_columns = <const int64_t*>_copy_to_buffer(
            segment.slot_columns, segment.term_count * sizeof(int64_t), buffers
        )

    # For a term in this many rows, adding a byte column is faster than adding postings.
    cdef uint32_t min_dense_rows = max(segment.row_count // (2 * LANES), <Py_ssize_t>_MIN_DENSE_TERM_ROWS)
    cdef Py_ssize_t max_dense_count = value_count // min_dense_rows
    cdef Py_ssize_t posting_capacity = value_count + _DENSE_HEADER_WORDS * max_dense_count
    cdef Py_ssize_t norm_bytes = _pad_row_count(segment.row_count) * sizeof(float)
    cdef uint32_t* term_offsets = <uint32_t*>buffers.allocate((segment.term_count + 1) * sizeof(uint32_t))
    cdef float* norms = <float*>buffers.allocate(norm_bytes)
    cdef _DenseTerm* dense_terms = <_DenseTerm*>scratch.allocate(max_dense_count * sizeof(_DenseTerm))
    cdef uint32_t* postings = <uint32_t*>scratch.allocate(posting_capacity * sizeof(uint32_t))
    cdef float* weights = <float*>scratch.allocate(max_row_terms * sizeof(float))
    cdef _SparseVector vector = _create_sparse_vector(max_row_terms, scratch)
    cdef uint32_t* cursors
    with nogil:
        cursors = <uint32_t*>scratch.allocate_zeros(segment.term_count * sizeof(uint32_t))
        _count_postings(segment[0], rows[0], row_ids, cursors)
        dense_count = _assign_posting_offsets(
            segment, cursors, term_offsets, min_dense_rows, posting_capacity, dense_terms
        )
        memset(norms, 0, norm_bytes)
        for i in range(segment.row_count):
            _read_csr_row(rows, row_ids[i], &vector)
            _prefetch_cursors(segment, &vector, cursors)
            norms[i] = _embed_sparse_vector(metric, &vector, weights, reduced_norms + i)
            segment.min_norm = min(segment.min_norm, norms[i])
            segment.has_exact_sums = segment.has_exact_sums and _has_exact_sums(metric, &vector, reduced_norms[i])
            segment.has_negative_weights |= _append_row_postings(segment[0], vector, weights, i, cursors, postings)
    segment.term_offsets = term_offsets
    segment.norms = norms

    _build_dense_terms(segment, dense_terms, dense_count, postings, buffers)
    cdef Py_ssize_t posting_count = term_offsets[segment.term_count] // 2
    segment.postings = <const uint32_t*>_copy_to_buffer(postings, posting_count * sizeof(uint32_t), buffers)
    return 0
