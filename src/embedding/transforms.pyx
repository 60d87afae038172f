# Contractive embeddings: maps from a row to coordinates whose L2 or L1 distance gives a lower bound on the metric.
# Categorical columns use one-hot encoding, with feature hashing where they have many categories.
# knn_fast/_metrics/embedding.py chooses the parameters that are applied here, and proves the bounds.

cdef enum EmbeddingKind:
    IDENTITY
    LINEAR  # (value - center) * weight, clamped to [-clamp, clamp], and 0 for NaN
    WHITENED  # LINEAR, then multiplied by the whitening matrix
    UNIT_NORM  # prepare_angular_vector, then divided by the norm
    UNIT_SPHERE  # (latitude, longitude) as a point in three dimensions
    BINARY  # value != 0
    AUGMENTED  # a unit vector with one more coordinate; see _embed_augmented

EMBEDDING_KINDS = {
    "identity": IDENTITY,
    "linear": LINEAR,
    "whitened": WHITENED,
    "unit_norm": UNIT_NORM,
    "unit_sphere": UNIT_SPHERE,
    "binary": BINARY,
    "augmented": AUGMENTED,
}

cdef struct OneHotColumn:
    int64_t column, bucket_count
    int64_t extra_start  # the coordinate of bucket 1, after those of all columns; bucket 0 uses coordinate `column`
    int64_t missing_bucket  # for NaN in a training row, unless it is embedded as `mean_coordinates`
    const double* mean_coordinates  # of the training rows, for each bucket; or NULL
    double variance  # of those coordinates, summed; 0 without `mean_coordinates`
    double low, high  # the smallest and the largest category code in the training rows
    double value  # of the one nonzero coordinate

cdef struct Embedding:
    EmbeddingKind kind
    Py_ssize_t column_count, dims  # of the input, and of the output
    bint is_l2  # reduced distances are squared L2, not L1
    # Padded arrays with one entry for each column:
    const double* center
    const double* weight
    const double* clamp
    # What a query's NaN adds to the reduced distance of every row, beyond the coordinates.
    const double* missing_penalty
    # The most that the coordinate of that NaN can add, unless the index masks it.
    const double* max_missing_contribution
    const OneHotColumn* one_hot_columns
    Py_ssize_t one_hot_count
    const double* whitening  # `dims` padded rows, for WHITENED; else NULL
    double max_squared_norm  # of the training rows, for AUGMENTED
    double difference_scale  # LINEAR: the factor from a column's scaled difference to the units of the coordinates
    # For missing="expected" if a training row has NaN; else NULL. A NaN is replaced by its column's entry.
    const double* imputed_values
    const double* imputed_variances  # what that replacement omits from a squared distance
    bint has_variance_coordinate  # the last coordinate restores it


cdef int _average_one_hot_coordinates(
    OneHotColumn* one_hot, const double[::1] frequencies, BufferOwner buffers
) except -1:
    """Set `mean_coordinates` and `variance` from the frequency of each category code."""
    cdef double* means = buffers.copy_doubles(np.zeros(one_hot.bucket_count))
    cdef double frequency_sum = 0, rounding_margin = 1e-6
    cdef Py_ssize_t i
    for i in range(frequencies.shape[0]):
        means[_get_category_bucket(one_hot, i)] += frequencies[i] * one_hot.value
        frequency_sum += frequencies[i]
    cdef double mean_square = (frequency_sum - rounding_margin) * one_hot.value * one_hot.value
    one_hot.mean_coordinates = means
    one_hot.variance = max(mean_square - sum_squares(means, one_hot.bucket_count), 0.0)
    return 0


cdef const OneHotColumn* _read_one_hot_columns(specs, BufferOwner buffers) except NULL:
    cdef OneHotColumn* columns = <OneHotColumn*>buffers.allocate(len(specs) * sizeof(OneHotColumn))
    cdef Py_ssize_t i
    for i, spec in enumerate(specs):
        columns[i].column = spec.column
        columns[i].bucket_count = spec.bucket_count
        columns[i].extra_start = spec.first_extra_coordinate
        columns[i].missing_bucket = spec.missing_bucket
        columns[i].low = spec.minimum
        columns[i].high = spec.maximum
        columns[i].value = spec.value
        columns[i].mean_coordinates = NULL
        columns[i].variance = 0
        if spec.frequencies is not None:
            _average_one_hot_coordinates(columns + i, spec.frequencies, buffers)
    return columns


cdef Embedding _read_embedding(spec, Py_ssize_t column_count, BufferOwner buffers) except *:
    """Copy a knn_fast._metrics.embedding.Embedding. `buffers` owns the arrays of the result."""
    cdef Embedding embedding
    cdef Py_ssize_t i
    embedding.kind = EMBEDDING_KINDS[spec.kind]
    embedding.column_count = column_count
    embedding.dims = spec.dims
    embedding.is_l2 = spec.is_l2
    embedding.center = buffers.copy_doubles(spec.center)
    embedding.weight = buffers.copy_doubles(spec.weight)
    embedding.clamp = buffers.copy_doubles(spec.clamp)
    embedding.missing_penalty = buffers.copy_doubles(spec.missing_penalty)
    embedding.max_missing_contribution = buffers.copy_doubles(spec.max_missing_contribution)
    embedding.one_hot_columns = _read_one_hot_columns(spec.one_hot, buffers)
    embedding.one_hot_count = len(spec.one_hot)
    embedding.whitening = NULL
    if spec.whitening is not None:
        embedding.whitening = buffers.copy_doubles(pad_rows(spec.whitening))
    embedding.max_squared_norm = spec.max_squared_norm
    embedding.difference_scale = spec.difference_scale
    embedding.imputed_values = NULL
    embedding.has_variance_coordinate = spec.imputation is not None and spec.is_l2
    if spec.imputation is not None:
        variances = spec.imputation.variances.copy()
        for i in range(embedding.one_hot_count):
            variances[embedding.one_hot_columns[i].column] = embedding.one_hot_columns[i].variance
        embedding.imputed_values = buffers.copy_doubles(spec.imputation.values)
        embedding.imputed_variances = buffers.copy_doubles(variances)
    return embedding


cdef inline bint is_linear(const Embedding* embedding) noexcept nogil:
    return embedding.kind == LINEAR and not embedding.one_hot_count and embedding.imputed_values == NULL


cdef inline bint embed_linear(
    const Embedding* embedding, const real* values, const real* prefetch_values, double* out
) noexcept nogil:
    """Apply the LINEAR map. Return whether it was lossless: no value was NaN or clamped.

    `values` is read in whole vectors, and may be `out`. Unless it is NULL, `prefetch_values` is a row to prefetch.
    """
    cdef Py_ssize_t j, column_count = embedding.column_count
    cdef const double* centers = embedding.center
    cdef const double* weights = embedding.weight
    cdef const double* clamps = embedding.clamp
    cdef uint32_t lossless_mask = make_prefix_mask(D_LANES)
    cdef f64v value, clamp
    for j from 0 <= j < column_count by D_LANES:
        if prefetch_values != NULL:
            prefetch(prefetch_values + j)
        value = d_load_real(values + j)
        clamp = d_load(clamps + j)
        if j + D_LANES > column_count:
            value = d_mask_prefix(value, column_count - j)
        value = d_mul(d_sub(value, d_load(centers + j)), d_load(weights + j))
        lossless_mask &= d_le(d_abs(value), clamp)
        value = d_min(d_replace_nan(value, d_broadcast(0)), clamp)
        d_store(out + j, d_max(value, d_sub(d_broadcast(0), clamp)))
    if prefetch_values != NULL:
        prefetch(<const char*>(prefetch_values + j) - 1)
    return lossless_mask == make_prefix_mask(D_LANES)


cdef inline Py_ssize_t _get_category_bucket(const OneHotColumn* one_hot, double category) noexcept nogil:
    """The first `bucket_count` integer steps from `low` have a bucket each, and any other category is hashed."""
    cdef double offset = category - one_hot.low
    if 0 <= offset < one_hot.bucket_count and offset == <int64_t>offset:
        return <Py_ssize_t>offset
    category += 0.0  # turns -0.0 into 0.0
    cdef uint64_t hash32 = mix_hash64(read64(&category)) >> 32
    return (hash32 * one_hot.bucket_count) >> 32  # multiply-shift range reduction


cdef void _embed_with_one_hot(
    const Embedding* embedding, double* values, double* categories, bint is_query
) noexcept nogil:
    """`categories` is a temporary buffer. A query's NaN or out-of-range category sets no coordinate."""
    cdef Py_ssize_t i, bucket, coordinate
    cdef const OneHotColumn* one_hot
    for i in range(embedding.one_hot_count):
        categories[i] = values[embedding.one_hot_columns[i].column]
    embed_linear(embedding, <const double*>values, NULL, values)
    memset(values + embedding.column_count, 0, (embedding.dims - embedding.column_count) * sizeof(double))
    for i in range(embedding.one_hot_count):
        one_hot = embedding.one_hot_columns + i
        if one_hot.low <= categories[i] <= one_hot.high:
            bucket = _get_category_bucket(one_hot, categories[i])
        elif is_query:
            continue
        elif one_hot.mean_coordinates == NULL:
            bucket = one_hot.missing_bucket
        else:
            values[one_hot.column] = one_hot.mean_coordinates[0]
            for bucket in range(1, one_hot.bucket_count):
                values[one_hot.extra_start + bucket - 1] = one_hot.mean_coordinates[bucket]
            continue
        coordinate = one_hot.extra_start + bucket - 1 if bucket else one_hot.column
        values[coordinate] = one_hot.value


cdef bint _impute_and_embed(
    const Embedding* embedding, double* values, double* temp_buffer, bint is_query
) noexcept nogil:
    """embed_row for missing="expected": a NaN is embedded at its column's mean, and its variance is one more term.

    A row's last coordinate is r, the root of its NaNs' variances. A query with NaNs gets s / 2 for its own root s,
    and that square is taken off its `bound_offset`. This leaves r**2 - r * s, which omits the columns that both lack.
    """
    cdef Py_ssize_t j
    cdef double variance = 0
    cdef bint has_nan = False, is_lossless = False
    for j in range(embedding.column_count):
        if values[j] != values[j]:
            has_nan = True
            values[j] = embedding.imputed_values[j]
            variance += embedding.imputed_variances[j]
    if embedding.one_hot_count:
        _embed_with_one_hot(embedding, values, temp_buffer, is_query)
    else:
        is_lossless = embed_linear(embedding, <const double*>values, NULL, values)
    if embedding.has_variance_coordinate:
        values[embedding.dims - 1] = sqrt(variance) / 2 if is_query else sqrt(variance)
    return is_lossless and (not has_nan or (embedding.has_variance_coordinate and not is_query))


cdef inline void scale_coordinates(double* values, Py_ssize_t count, double scale) noexcept nogil:
    """Multiply `values` by `scale`. A scale of 0 turns infinity and NaN into 0 too."""
    cdef Py_ssize_t j
    for j from 0 <= j < count by D_LANES:
        d_store(values + j, d_replace_nan(d_mul(d_load(values + j), d_broadcast(scale)), d_broadcast(0)))


cdef inline bint _embed_unit_norm(const MetricParams* metric, double* values) noexcept nogil:
    cdef double squared_norm = prepare_angular_vector(metric, values)
    cdef bint is_lossless = 0 < squared_norm < INFINITY
    scale_coordinates(values, metric.column_count, 1 / sqrt(squared_norm) if is_lossless else 0)
    return is_lossless


cdef inline bint _embed_augmented(const Embedding* embedding, double* values, bint is_query) noexcept nogil:
    """With M the largest norm, a row x becomes (x / M, sqrt(1 - |x / M|**2)), and a query q becomes (q / |q|, 0).

    A query whose products with the rows may underflow is not lossless, and stays at the origin.
    """
    cdef Py_ssize_t column_count = embedding.column_count
    cdef double squared_norm = sum_squares(values, column_count)
    cdef double squared_divisor = squared_norm if is_query else max(squared_norm, embedding.max_squared_norm)
    cdef bint is_lossless = squared_norm < INFINITY and squared_divisor >= MIN_SAFE_SUM
    scale_coordinates(values, column_count, 1 / sqrt(squared_divisor) if is_lossless else 0)
    values[column_count] = sqrt(1 - squared_norm / squared_divisor) if is_lossless else 0
    return is_lossless


cdef inline void _embed_unit_sphere(const MetricParams* metric, double* values) noexcept nogil:
    cdef double latitude = values[metric.latitude_column] * metric.radians_per_unit
    cdef double longitude = values[1 - metric.latitude_column] * metric.radians_per_unit
    if not fabs(latitude) + fabs(longitude) < INFINITY:
        latitude = longitude = 0
    values[0] = cos(latitude) * cos(longitude)
    values[1] = cos(latitude) * sin(longitude)
    values[2] = sin(latitude)


cdef inline bint _embed_whitened(const Embedding* embedding, double* values, double* temp_buffer) noexcept nogil:
    cdef Py_ssize_t j, column_count = embedding.column_count, stride = round_up_to_lanes(column_count)
    cdef bint is_lossless = embed_linear(embedding, <const double*>values, NULL, values)
    memcpy(temp_buffer, values, stride * sizeof(double))
    for j in range(column_count):
        values[j] = sum_products(embedding.whitening + j * stride, temp_buffer, column_count)
    return is_lossless


cdef bint _embed_by_kind(
    const Embedding* embedding, const MetricParams* metric, double* values, double* temp_buffer, bint is_query
) noexcept nogil:
    """embed_row for every kind but LINEAR. It is not inlined, which keeps the callers' loops small."""
    cdef Py_ssize_t j
    if embedding.kind == UNIT_NORM:
        return _embed_unit_norm(metric, values)
    if embedding.kind == AUGMENTED:
        return _embed_augmented(embedding, values, is_query)
    if embedding.kind == WHITENED:
        return _embed_whitened(embedding, values, temp_buffer)
    if embedding.kind == UNIT_SPHERE:
        _embed_unit_sphere(metric, values)
    elif embedding.kind == BINARY:
        for j in range(embedding.column_count):
            values[j] = values[j] != 0
    return True


cdef inline bint embed_row(
    const Embedding* embedding, const MetricParams* metric, double* values, double* temp_buffer, bint is_query
) noexcept nogil:
    """Replace `values` with their coordinates. Return False if their distances may understate those of the metric.

    The coordinates are finite for any input, because training rows are validated only later, when they are stored.
    """
    if embedding.imputed_values != NULL:
        return _impute_and_embed(embedding, values, temp_buffer, is_query)
    if embedding.one_hot_count:
        _embed_with_one_hot(embedding, values, temp_buffer, is_query)
        return False
    if embedding.kind == LINEAR:
        return embed_linear(embedding, <const double*>values, NULL, values)
    return _embed_by_kind(embedding, metric, values, temp_buffer, is_query)


cdef inline void to_float32_offsets(
    const double* coordinates, const double* origin, Py_ssize_t dims, float* out
) noexcept nogil:
    """Write `coordinates - origin`, rounded to float32, in whole vectors."""
    cdef Py_ssize_t j
    for j from 0 <= j < dims by LANES:
        f_store(out + j, f_load_offset(coordinates + j, origin + j))
