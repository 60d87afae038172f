# The mutable state of a search: one QueryState for each query in progress, and one SearchContext for each chunk.
#
# An index appends the rows whose lower bound is within the query's threshold to its candidate buffer. They are refined
# late and in order of their bounds, by which time the threshold has pruned most of them. Bounds and thresholds are
# reduced distances between embeddings: squared L2, or L1. A binary scan tightens them for the Jaccard distance.

cdef enum DistanceTransform:  # how the reduced distance grows with the metric distance d
    PROPORTIONAL
    QUADRATIC
    ODDS  # d / (1 - d)
    AFFINE  # 2 plus a multiple of d, which may be negative

DISTANCE_TRANSFORMS = {"proportional": PROPORTIONAL, "quadratic": QUADRATIC, "odds": ODDS, "affine": AFFINE}

cdef enum:
    MAX_APPEND_COUNT = 32  # the most candidates that an index appends between two checks of `candidate_count`
    _INTERRUPT_CHECK_WORK = 1 << 24  # work is counted in approximate nanoseconds

cdef struct QueryState

# It may write up to one vector past the end of both `positions` and `distances`.
ctypedef void (*DistanceFunction)(
    const QueryState* state, int32_t* positions, Py_ssize_t count, double* distances
) noexcept nogil

cdef struct SearchContext:
    const RowStorage* storage
    DistanceFunction distance_function
    void* distance_computer  # the state of a `distance_function` that needs more than `storage`, or NULL
    DistanceTransform transform
    bint is_l2
    double relative_tolerance_factor  # 1 plus a margin for all rounding that is proportional to a distance
    double cross_term_factor  # see get_query_error
    Py_ssize_t effective_k  # k, plus 1 in a self-query; 0 if there is no k
    bint has_conditions  # the row filter can reject more than the query's own row
    Py_ssize_t candidate_capacity  # the candidate count that triggers refinement
    int64_t* interior_counts  # see KernelRequest.skip_sort; NULL if every neighbor must be refined
    int32_t* selected_positions  # the output of partition_candidates
    double* temp_distances
    int64_t scanned_count, refined_count, node_bound_count
    int64_t work_since_check, work_per_distance
    const bint* is_cancelled

cdef struct QueryState:
    # The candidate buffer:
    float* lower_bounds
    int32_t* positions
    Py_ssize_t candidate_count
    float threshold  # a row with a larger lower bound is pruned
    # How the query's reduced distances relate to its metric distances:
    double distance_scale  # the factor of the DistanceTransform
    double transform_offset  # subtracted from its result; 0 unless the query has a substitute (far_queries.pyx)
    double embedding_error  # the square of the most that rounding displaces the query and a row, together
    double bound_offset  # a part of every reduced distance that the bounds omit; negative if they may overstate it
    bint preserves_order  # reduced distances, before any projection, rank the rows as the metric does
    float residual_norm  # an upper bound on the norm of the component that a projection discards
    # The query itself:
    Py_ssize_t query_index
    Py_ssize_t assigned_partition  # the leaf or inverted list that contains it, or -1
    double* coordinates
    const float* unprojected_offsets  # with a projection: the embedded coordinates minus its origin
    float* valid_mask  # 0 for a coordinate that stands for NaN, else 1; NULL unless the index masks missing values
    QueryVector query
    Collector collector
    SearchContext* context
    void* index_state  # per-query state that belongs to the index, or NULL


cdef int check_interrupt(SearchContext* context) except -1 nogil:
    """Raise if a signal handler raises, as that of Ctrl-C does, or if the request was cancelled."""
    context.work_since_check = 0
    with gil:
        PyErr_CheckSignals()
        if context.is_cancelled[0]:
            raise InterruptedError("the search was cancelled")
    return 0


cdef inline int record_work(SearchContext* context, int64_t work) except -1 nogil:
    """Add `work`, in approximate nanoseconds, and check for an interrupt when enough has accumulated."""
    context.work_since_check += work
    return check_interrupt(context) if context.work_since_check > _INTERRUPT_CHECK_WORK else 0


cdef int64_t _estimate_distance_work(const MetricParams* metric) noexcept:
    cdef int64_t work_per_column = 1
    if metric.kind == MAHALANOBIS:  # a matrix-vector product
        work_per_column += metric.column_count // 8
    elif metric.kind == MINKOWSKI:  # a call of pow
        work_per_column = 16
    return 16 + metric.column_count * work_per_column


cdef inline Py_ssize_t _get_candidate_stride(const SearchContext* context) noexcept:
    """Return the allocated length of a candidate array, with the margin for appends and vector stores."""
    return round_up_to_lanes(context.candidate_capacity + MAX_APPEND_COUNT + 2 * MAX_LANES)


cdef bint _can_count_by_bounds(KernelRequest request, const RowStorage* storage) noexcept:
    """Return whether an indexed row is exactly one neighbor, and its distance is the norm of its embedding's offset."""
    if request.interior_counts == NULL or request.is_self_query or request.has_conditions:
        return False
    cdef bint is_norm = storage.metric.kind == EUCLIDEAN or storage.metric.kind == MANHATTAN
    return is_norm and not storage.metric.has_categorical_or_nan and storage.duplicate_offsets == NULL


cdef int init_search_context(
    SearchContext* context, KernelRequest request, const RowStorage* storage, DistanceFunction distance_function,
    void* distance_computer, DistanceTransform transform, bint is_l2, double relative_tolerance_factor,
    double cross_term_factor, Py_ssize_t extra_capacity, Scratch scratch,
) except -1:
    """Set every field. A candidate buffer holds 4 * effective_k + `extra_capacity` rows."""
    context.storage = storage
    context.distance_function = distance_function
    context.distance_computer = distance_computer
    context.transform = transform
    context.is_l2 = is_l2
    context.relative_tolerance_factor = relative_tolerance_factor
    context.cross_term_factor = cross_term_factor
    context.effective_k = request.k + request.is_self_query if request.k else 0
    context.has_conditions = request.has_conditions
    context.interior_counts = request.interior_counts if _can_count_by_bounds(request, storage) else NULL
    context.candidate_capacity = 4 * context.effective_k + extra_capacity
    context.selected_positions = <int32_t*>scratch.allocate(_get_candidate_stride(context) * sizeof(int32_t))
    context.temp_distances = <double*>scratch.allocate(_get_candidate_stride(context) * sizeof(double))
    context.scanned_count = context.refined_count = context.node_bound_count = 0
    context.work_since_check = 0
    context.work_per_distance = _estimate_distance_work(&storage.metric)
    context.is_cancelled = &request.is_cancelled
    return 0


cdef QueryState* create_query_states(
    SearchContext* context, KernelRequest request, Py_ssize_t count, Scratch scratch
) except NULL:
    """Allocate `count` zeroed states, each with a candidate buffer and a collector."""
    cdef Py_ssize_t i, array_stride = _get_candidate_stride(context)
    cdef Py_ssize_t state_stride = 2 * array_stride + MAX_LANES
    cdef QueryState* states = <QueryState*>scratch.allocate_zeros(count * sizeof(QueryState))
    cdef float* candidate_arrays = <float*>scratch.allocate(count * state_stride * sizeof(float))
    for i in range(count):
        states[i].context = context
        states[i].lower_bounds = candidate_arrays + i * state_stride
        states[i].positions = <int32_t*>(states[i].lower_bounds + array_stride)
        request.init_collector(&states[i].collector, scratch)
    return states


cdef void add_search_statistics(KernelRequest request, const SearchContext* context) noexcept:
    request.scanned_count += context.scanned_count
    request.refined_count += context.refined_count
    request.node_bound_count += context.node_bound_count
