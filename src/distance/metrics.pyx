# The definition of each compiled metric, evaluated on one (row, query) pair in float64.
# Both vectors are padded with zeros. A `row` that is not const is overwritten.

cdef enum MetricKind:
    EUCLIDEAN
    SQEUCLIDEAN
    MANHATTAN
    MEAN_ABS_DIFF  # Gower and Hamming
    CHEBYSHEV
    MINKOWSKI
    NAN_EUCLIDEAN
    MAHALANOBIS
    COSINE
    CORRELATION
    HAVERSINE
    JACCARD
    INNER_PRODUCT

METRIC_KINDS = {
    "euclidean": EUCLIDEAN,
    "sqeuclidean": SQEUCLIDEAN,
    "manhattan": MANHATTAN,
    "mean_abs_diff": MEAN_ABS_DIFF,
    "chebyshev": CHEBYSHEV,
    "minkowski": MINKOWSKI,
    "nan_euclidean": NAN_EUCLIDEAN,
    "mahalanobis": MAHALANOBIS,
    "cosine": COSINE,
    "correlation": CORRELATION,
    "haversine": HAVERSINE,
    "jaccard": JACCARD,
    "inner_product": INNER_PRODUCT,
}

cdef struct MetricParams:
    MetricKind kind
    Py_ssize_t column_count
    double power  # p, for MINKOWSKI
    double divisor  # of the sum, for MEAN_ABS_DIFF; else 1
    double radians_per_unit, sphere_radius  # for HAVERSINE
    Py_ssize_t latitude_column  # 0 or 1; the other column is the longitude
    bint is_scaled  # some factor is not 1, or an origin is set
    bint has_categorical_or_nan  # in the training rows
    bint is_mismatch_count  # the distance is the number of differing columns, divided by `divisor`
    # Padded arrays with one entry for each column:
    const double* factor
    const double* origin
    const double* missing_distance  # the difference where the query's value is NaN; NaN if NaN is invalid input
    const uint64_t* categorical_mask  # all bits set for a categorical column
    const uint64_t* numeric_mask  # its complement
    const double* max_magnitude  # the largest absolute value that cannot overflow
    const double* inverse_covariance  # padded rows, for MAHALANOBIS; else NULL
    # The training columns' distributions, for missing="expected". If `missing_mean` is NULL, `missing_distance` also
    # applies where only the row's value is NaN.
    const double* missing_mean
    const double* missing_std  # times `factor`
    const int64_t* category_offsets  # column j has the half-open range from entry j to entry j + 1 of the next array
    const double* category_frequencies  # by category code

cdef enum:
    _MAX_MULTIPLIED_POWER = 8  # integer powers up to this use repeated multiplication, not pow()

cdef double MIN_SAFE_SUM = 1e-280  # a smaller sum of powers may have lost summands to underflow
# The product of two squared norms in this range can neither underflow nor overflow.
cdef double MIN_SAFE_SQUARED_NORM = 1e-140
cdef double MAX_SAFE_SQUARED_NORM = 1e140


cdef MetricParams read_metric_params(spec, BufferOwner buffers) except *:
    """Copy a knn_fast._metrics.params.MetricParams. `buffers` owns the arrays of the result."""
    cdef MetricParams metric
    metric.kind = METRIC_KINDS[spec.kind]
    metric.column_count = len(spec.factor)
    metric.power = spec.power
    metric.divisor = spec.divisor
    metric.radians_per_unit = spec.sphere.radians_per_unit
    metric.sphere_radius = spec.sphere.radius
    metric.latitude_column = spec.sphere.latitude_column
    metric.is_scaled = spec.is_scaled
    metric.has_categorical_or_nan = spec.has_categorical_or_nan
    metric.is_mismatch_count = metric.kind == MEAN_ABS_DIFF and not spec.is_scaled and spec.categorical.all()
    metric.factor = buffers.copy_doubles(spec.factor)
    metric.origin = buffers.copy_doubles(spec.origin)
    metric.missing_distance = buffers.copy_doubles(spec.missing_distance)
    metric.max_magnitude = buffers.copy_doubles(spec.max_magnitude)
    categorical_mask = -spec.categorical.astype(np.int64)
    metric.categorical_mask = <const uint64_t*>buffers.copy_doubles(categorical_mask.view(np.float64))
    metric.numeric_mask = <const uint64_t*>buffers.copy_doubles((~categorical_mask).view(np.float64))
    metric.inverse_covariance = NULL
    if spec.inverse_covariance is not None:
        metric.inverse_covariance = buffers.copy_doubles(pad_rows(spec.inverse_covariance))
    metric.missing_mean = NULL
    if spec.distributions is not None:
        metric.missing_mean = buffers.copy_doubles(spec.distributions.mean)
        metric.missing_std = buffers.copy_doubles(spec.distributions.std * spec.factor)
        metric.category_offsets = <const int64_t*>buffers.copy_doubles(
            spec.distributions.category_offsets.view(np.float64)
        )
        metric.category_frequencies = buffers.copy_doubles(spec.distributions.category_frequencies)
    return metric


cdef inline bint is_angular(const MetricParams* metric) noexcept nogil:
    return metric.kind == COSINE or metric.kind == CORRELATION


cdef inline f64v compute_difference_vector(
    const MetricParams* metric, f64v row_values, const double* query, const double* missing_differences,
    Py_ssize_t column,
) noexcept nogil:
    """Return the scaled absolute differences in D_LANES columns. Categories differ by 0 or 1 before scaling."""
    cdef f64v query_values = d_load(query + column), zero = d_broadcast(0)
    cdef f64v numeric = d_and(d_abs(d_sub(row_values, query_values)), metric.numeric_mask + column)
    cdef f64v categorical = d_and(d_not_equal(row_values, query_values), metric.categorical_mask + column)
    cdef f64v zero_or_nan = d_mul(d_mul(row_values, zero), query_values)  # a comparison of categories loses the NaN
    cdef f64v difference = d_mul(d_add(d_add(numeric, categorical), zero_or_nan), d_load(metric.factor + column))
    return d_replace_nan(difference, d_load(missing_differences + column))


cdef inline void compute_differences(
    const MetricParams* metric, double* row, const double* query, const double* missing_differences
) noexcept nogil:
    """Replace `row` with its scaled absolute differences from `query`."""
    cdef Py_ssize_t j
    for j from 0 <= j < metric.column_count by D_LANES:
        d_store(row + j, compute_difference_vector(metric, d_load(row + j), query, missing_differences, j))


cdef double compute_norm(double* values, Py_ssize_t count) noexcept nogil:
    """Return the L2 norm of `values`, which are rescaled in place if their squares underflow."""
    cdef double total = sum_squares(values, count)
    if total >= MIN_SAFE_SUM:
        return sqrt(total)
    cdef int exponent = rescale_by_power_of_two(values, count)
    return ldexp(sqrt(sum_squares(values, count)), exponent)


cdef inline double _get_category_frequency(const MetricParams* metric, Py_ssize_t column, double code) noexcept nogil:
    cdef Py_ssize_t start = metric.category_offsets[column]
    if 0 <= code < metric.category_offsets[column + 1] - start and code == <int64_t>code:
        return metric.category_frequencies[start + <int64_t>code]
    return 0


cdef void compute_expected_differences(const MetricParams* metric, const double* query, double* out) noexcept nogil:
    """Write, for each column, the root mean square difference between the query's value and the training values."""
    cdef double terms[MAX_LANES]
    cdef Py_ssize_t j
    memset(terms, 0, sizeof(terms))
    for j in range(metric.column_count):
        if query[j] != query[j]:
            out[j] = metric.missing_distance[j]
        elif metric.categorical_mask[j]:
            out[j] = sqrt(1 - _get_category_frequency(metric, j, query[j])) * metric.factor[j]
        else:
            terms[0] = (query[j] - metric.missing_mean[j]) * metric.factor[j]
            terms[1] = metric.missing_std[j]
            out[j] = compute_norm(terms, 2)


cdef double _sum_powers(const double* values, double* powers, Py_ssize_t count, double power) noexcept nogil:
    cdef Py_ssize_t j
    cdef int _
    if power > <double>_MAX_MULTIPLIED_POWER or power != <int>power:
        for j in range(count):
            powers[j] = pow(values[j], power)
    else:
        memcpy(powers, values, round_up_to_lanes(count) * sizeof(double))
        for _ in range(<int>power - 1):
            for j from 0 <= j < count by D_LANES:
                d_store(powers + j, d_mul(d_load(powers + j), d_load(values + j)))
    return sum_values(powers, count)


cdef double compute_minkowski(double* differences, double* temp_buffer, Py_ssize_t count, double power) noexcept nogil:
    """Return the Lp norm of `differences`, which are rescaled in place if their powers underflow or overflow."""
    cdef double scale = 1, total = _sum_powers(differences, temp_buffer, count, power)
    cdef Py_ssize_t j
    if not MIN_SAFE_SUM <= total < INFINITY:
        scale = find_max_magnitude(differences, count)
        if scale > 0:
            for j in range(count):
                differences[j] /= scale
        total = _sum_powers(differences, temp_buffer, count, power)
    return scale * pow(total, 1 / power)


cdef inline double rescale_nan_euclidean(double norm, Py_ssize_t column_count, Py_ssize_t present_count) noexcept nogil:
    return norm * sqrt(<double>column_count / present_count) if present_count else INFINITY


cdef double _compute_nan_euclidean(const MetricParams* metric, double* row, const double* query) noexcept nogil:
    cdef Py_ssize_t j, present_count = 0  # of the columns where neither value is NaN
    for j in range(metric.column_count):
        present_count += (row[j] == row[j]) & (query[j] == query[j])
    compute_differences(metric, row, query, metric.missing_distance)
    return rescale_nan_euclidean(compute_norm(row, metric.column_count), metric.column_count, present_count)


cdef double _compute_mahalanobis(
    const MetricParams* metric, double* row, const double* query, double* temp_buffer
) noexcept nogil:
    cdef Py_ssize_t j, column_count = metric.column_count, stride = round_up_to_lanes(column_count)
    cdef int exponent = 0
    for j in range(column_count):
        row[j] = (row[j] - query[j]) * metric.factor[j]
    if not MIN_SAFE_SQUARED_NORM <= sum_squares(row, column_count) <= MAX_SAFE_SQUARED_NORM:
        exponent = rescale_by_power_of_two(row, column_count)
    for j in range(column_count):
        temp_buffer[j] = sum_products(metric.inverse_covariance + j * stride, row, column_count)
    cdef double quadratic_form = sum_products(temp_buffer, row, column_count)
    return ldexp(sqrt(max(quadratic_form, 0.0)), exponent)


cdef double prepare_angular_vector(const MetricParams* metric, double* values) noexcept nogil:
    """Scale `values` in place, and center them for CORRELATION. Return their squared norm, which is safe or 0."""
    cdef Py_ssize_t j, column_count = metric.column_count
    cdef double shift
    if metric.is_scaled:
        for j in range(column_count):
            values[j] = (values[j] - metric.origin[j]) * metric.factor[j]
    if metric.kind == CORRELATION:
        shift = values[0]  # subtracted before the mean, so that a constant vector becomes exactly zero
        for j in range(column_count):
            values[j] -= shift
        shift = sum_values(values, column_count) / column_count
        for j in range(column_count):
            values[j] -= shift
    cdef double squared_norm = sum_squares(values, column_count)
    if MIN_SAFE_SQUARED_NORM <= squared_norm <= MAX_SAFE_SQUARED_NORM:
        return squared_norm
    rescale_by_power_of_two(values, column_count)
    return sum_squares(values, column_count)


cdef inline double compute_cosine(
    double dot_product, double row_squared_norm, double query_squared_norm
) noexcept nogil:
    # Identical vectors are at exactly 0: all three arguments equal some s, and sqrt(s * s) == s in IEEE 754.
    if row_squared_norm == 0 or query_squared_norm == 0:
        return 1
    cdef double similarity = dot_product / sqrt(row_squared_norm * query_squared_norm)
    return min(max(1 - similarity, 0.0), 2.0)


cdef inline double negate_dot_product(double dot_product) noexcept nogil:
    return -dot_product + 0.0  # the addition turns -0.0 into 0.0


cdef double _compute_haversine(const MetricParams* metric, const double* row, const double* query) noexcept nogil:
    cdef Py_ssize_t latitude = metric.latitude_column, longitude = 1 - latitude
    cdef double to_radians = metric.radians_per_unit
    cdef double latitude_sine = sin((row[latitude] - query[latitude]) * to_radians / 2)
    cdef double longitude_sine = sin((row[longitude] - query[longitude]) * to_radians / 2)
    cdef double cosine_product = cos(row[latitude] * to_radians) * cos(query[latitude] * to_radians)
    cdef double haversine = latitude_sine * latitude_sine + cosine_product * (longitude_sine * longitude_sine)
    return 2 * asin(sqrt(min(max(haversine, 0.0), 1.0))) * metric.sphere_radius


cdef double compute_jaccard(const double* row, const double* query, Py_ssize_t column_count) noexcept nogil:
    cdef Py_ssize_t j, union_count = 0, mismatch_count = 0
    for j in range(column_count):
        union_count += (row[j] != 0) | (query[j] != 0)
        mismatch_count += (row[j] != 0) ^ (query[j] != 0)
    return <double>mismatch_count / union_count if union_count else 0


cdef double compute_distance(
    const MetricParams* metric, double* row, const double* query, double query_squared_norm,
    const double* missing_differences, double* temp_buffer,
) noexcept nogil:
    """For an angular metric, `query` and `query_squared_norm` must come from prepare_angular_vector."""
    cdef Py_ssize_t column_count = metric.column_count
    cdef MetricKind kind = metric.kind
    cdef double row_squared_norm
    if is_angular(metric):
        row_squared_norm = prepare_angular_vector(metric, row)
        return compute_cosine(sum_products(row, query, column_count), row_squared_norm, query_squared_norm)
    if kind == INNER_PRODUCT:
        return negate_dot_product(sum_products(row, query, column_count))
    if kind == HAVERSINE:
        return _compute_haversine(metric, row, query)
    if kind == JACCARD:
        return compute_jaccard(row, query, column_count)
    if kind == MAHALANOBIS:
        return _compute_mahalanobis(metric, row, query, temp_buffer)
    if kind == NAN_EUCLIDEAN:
        return _compute_nan_euclidean(metric, row, query)
    compute_differences(metric, row, query, missing_differences)
    if kind == EUCLIDEAN:
        return compute_norm(row, column_count)
    if kind == SQEUCLIDEAN:
        return sum_squares(row, column_count)
    if kind == CHEBYSHEV:
        return find_max_magnitude(row, column_count)
    if kind == MINKOWSKI:
        return compute_minkowski(row, temp_buffer, column_count, metric.power)
    return sum_values(row, column_count) / metric.divisor
