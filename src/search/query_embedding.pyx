# Embedding and projecting dense queries, and bounding the rounding error of both steps.

cdef struct ErrorModel:
    # knn_fast._metrics.embedding.Embedding defines these. Here the two embedding errors are squared.
    DistanceTransform transform
    double distance_scale
    double embedding_relative_error, embedding_absolute_error
    double distance_rounding_error
    bint preserves_order


cdef ErrorModel _read_error_model(embedding_spec) except *:
    cdef double relative_error = embedding_spec.embedding_relative_error
    cdef double absolute_error = embedding_spec.embedding_absolute_error
    cdef double square_factor = 2 if absolute_error else 1  # (a + b)**2 <= 2 a**2 + 2 b**2
    return ErrorModel(
        transform=DISTANCE_TRANSFORMS[embedding_spec.transform],
        distance_scale=embedding_spec.distance_scale,
        embedding_relative_error=square_factor * relative_error ** 2,
        embedding_absolute_error=square_factor * absolute_error ** 2,
        distance_rounding_error=embedding_spec.distance_rounding_error,
        preserves_order=embedding_spec.preserves_order,
    )


cdef inline double _bound_embedding_error(const ErrorModel* error_model, double squared_norm) noexcept nogil:
    return error_model.embedding_relative_error * squared_norm + error_model.embedding_absolute_error


cdef inline float get_frame_error_ratio(bint is_l2) noexcept nogil:
    """Return the error of float32 offsets, as a fraction of the reduced distance from their origin to the query."""
    # With o the origin, rounding displaces q and x by e <= 2**-24 (|q - o| + |x - o|) <= 2**-23 |q - o| + 2**-24 d.
    # For L2, (d + e)**2 <= (1 + 2**-18) d**2 + (1 + 2**18) e**2. The relative tolerance covers the terms in d.
    return 2.0 ** -27 if is_l2 else 2.0 ** -22


cdef void _apply_missing_penalties(QueryState* state, const Embedding* embedding, bint masks_missing) noexcept nogil:
    """Adjust `bound_offset` and `valid_mask` for the query's NaNs and unseen categories."""
    cdef const double* values = state.query.values
    cdef const OneHotColumn* one_hot
    cdef Py_ssize_t j
    for j in range(embedding.column_count):
        if values[j] != values[j]:
            state.bound_offset += embedding.missing_penalty[j]
            # For a one-hot column the maximum contribution is 0. Its coordinate is an ordinary bucket, never masked.
            if masks_missing and embedding.max_missing_contribution[j] > 0:
                state.valid_mask[j] = 0
            else:
                state.bound_offset -= embedding.max_missing_contribution[j]
    if embedding.has_variance_coordinate:  # see _impute_and_embed
        state.bound_offset -= state.coordinates[embedding.dims - 1] * state.coordinates[embedding.dims - 1]
    for j in range(embedding.one_hot_count):
        one_hot = embedding.one_hot_columns + j
        if values[one_hot.column] < one_hot.low or values[one_hot.column] > one_hot.high:
            # An unseen category sets no bucket, so its coordinates account for only half of a mismatch.
            state.bound_offset += one_hot.value * one_hot.value if embedding.is_l2 else one_hot.value


cdef inline double _embed_query(
    QueryState* state, FilterSpace space, const ErrorModel* error_model, bint masks_missing
) noexcept nogil:
    """Set the coordinates and the error terms from `state.query`. `masks_missing`: the index reads `valid_mask`.

    Return the squared norm to which the embedding error is relative.
    """
    cdef const Embedding* embedding = &space.embedding
    cdef QueryVector* query = &state.query
    cdef double* coordinates = state.coordinates
    cdef Py_ssize_t j, dims = space.dims
    cdef double squared_norm
    cdef bint is_lossless
    if is_linear(embedding):
        is_lossless = embed_linear(embedding, <const double*>query.values, NULL, coordinates)
    else:
        memcpy(coordinates, query.values, round_up_to_lanes(embedding.column_count) * sizeof(double))
        is_lossless = embed_row(embedding, &space.metric, coordinates, query.temp_buffer, True)
    state.preserves_order = is_lossless & error_model.preserves_order
    state.bound_offset = -error_model.distance_rounding_error
    state.transform_offset = 0
    if masks_missing:
        for j from 0 <= j < dims by LANES:
            f_store(state.valid_mask + j, f_broadcast(1))
    if query.has_categorical_or_nan:
        _apply_missing_penalties(state, embedding, masks_missing and space.basis == NULL)
    if is_angular(&space.metric):
        query.squared_norm = prepare_angular_vector(&space.metric, query.values)

    if embedding.kind != WHITENED:
        squared_norm = compute_ordered_sum(SQUARE, coordinates, NULL, NULL, embedding.dims)
    elif is_lossless:  # the error is relative to the vector before whitening, which embed_row left in `temp_buffer`
        squared_norm = sum_squares(query.temp_buffer, embedding.column_count)
    else:  # clamping before whitening invalidates the bound
        squared_norm = INFINITY
    state.distance_scale = error_model.distance_scale
    if error_model.transform == ODDS:
        state.distance_scale *= squared_norm
    elif error_model.transform == AFFINE and is_lossless:
        state.distance_scale /= sqrt(sum_squares(query.values, embedding.column_count))
    elif error_model.transform == AFFINE:  # no bound holds
        squared_norm = INFINITY
    state.embedding_error = _bound_embedding_error(error_model, squared_norm)
    return squared_norm


cdef float* _allocate_projection_workspace(FilterSpace space, Py_ssize_t query_count, Scratch scratch) except NULL:
    cdef Py_ssize_t floats_per_query = round_up_to_lanes(space.embedding.dims) + space.basis_column_count
    return <float*>scratch.allocate(query_count * floats_per_query * sizeof(float))


cdef void _project_queries(
    QueryState* states, Py_ssize_t count, FilterSpace space, const ErrorModel* error_model, float* workspace
) noexcept nogil:
    """Replace the embedded coordinates of each query by their projection onto `space.basis`."""
    cdef Py_ssize_t i, j, dims = space.embedding.dims, stride = round_up_to_lanes(dims)
    cdef Py_ssize_t projected_stride = space.basis_column_count
    cdef float* offsets = workspace
    cdef float* projected = workspace + count * stride
    cdef double squared_norm
    for i in range(count):
        to_float32_offsets(states[i].coordinates, space.origin, dims, offsets + i * stride)
        states[i].unprojected_offsets = offsets + i * stride
        squared_norm = compute_ordered_sum(SQUARED_DIFF, states[i].coordinates, space.origin, NULL, dims)
        states[i].embedding_error = max(states[i].embedding_error, _bound_embedding_error(error_model, squared_norm))
    multiply_rows(offsets, count, stride, dims, space.basis, projected_stride, projected)
    for i in range(count):
        states[i].residual_norm = space.bound_residual_norm(offsets + i * stride, projected + i * projected_stride)
        for j in range(round_up_to_lanes(space.dims)):
            states[i].coordinates[j] = projected[i * projected_stride + j]
