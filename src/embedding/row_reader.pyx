# Reads training rows as embedded coordinates, one at a time, so that the whole embedded matrix is never stored.
# create_embedded_row_reader is in filter_space.pyx.

cdef enum:
    _READER_PREFETCH_LINES = 64

cdef struct EmbeddedRowReader:
    Matrix rows
    const MetricParams* metric
    Embedding embedding
    const double* origin  # subtracted from the coordinates before they are rounded to float32
    double* coordinates  # of the last row read
    double* temp_buffer
    bint is_lossless  # for all rows read so far


cdef inline const double* read_embedded_row(
    EmbeddedRowReader* reader, Py_ssize_t row_id, Py_ssize_t prefetch_row_id
) noexcept nogil:
    """Return the coordinates of `row_id`, which are valid until the next call, and prefetch `prefetch_row_id`."""
    cdef const Matrix* rows = &reader.rows
    cdef const Embedding* embedding = &reader.embedding
    cdef const char* values = get_row_pointer(rows, row_id)
    cdef const char* prefetch_values = get_row_pointer(rows, prefetch_row_id)
    cdef bint can_skip_conversion = is_linear(embedding) and can_overread_row(rows, row_id)
    cdef bint is_lossless
    # embed_linear prefetches as it reads. Prefetching a long row all at once measured slower.
    if can_skip_conversion and rows.type_code == b"d":
        is_lossless = embed_linear(embedding, <const double*>values, <const double*>prefetch_values, reader.coordinates)
    elif can_skip_conversion and rows.type_code == b"f":
        is_lossless = embed_linear(embedding, <const float*>values, <const float*>prefetch_values, reader.coordinates)
    elif can_skip_conversion and rows.type_code == b"e":
        is_lossless = embed_linear(
            embedding, <const float16*>values, <const float16*>prefetch_values, reader.coordinates
        )
    else:
        prefetch_row(rows, prefetch_row_id, _READER_PREFETCH_LINES)
        read_row(rows, row_id, reader.coordinates)
        is_lossless = embed_row(embedding, reader.metric, reader.coordinates, reader.temp_buffer, False)
    reader.is_lossless &= is_lossless
    return reader.coordinates


cdef inline void read_float32_rows(
    EmbeddedRowReader* reader, const int32_t* selection, Py_ssize_t selection_size, Py_ssize_t start, Py_ssize_t count,
    Py_ssize_t dims, float* out,
) noexcept nogil:
    """Write the padded float32 offsets from `reader.origin` of the rows selection[start:start + count].

    A NULL selection is the identity. Prefetching continues past these rows, up to `selection_size`.
    """
    cdef Py_ssize_t i, prefetch_row_id, prefetch_distance = get_prefetch_distance(&reader.rows)
    cdef const double* coordinates
    for i in range(start, start + count):
        prefetch_row_id = get_selected_index(selection, min(i + prefetch_distance, selection_size - 1))
        coordinates = read_embedded_row(reader, get_selected_index(selection, i), prefetch_row_id)
        to_float32_offsets(coordinates, reader.origin, dims, out)
        out += round_up_to_lanes(dims)
