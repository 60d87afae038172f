# Deterministic pseudo-random numbers and stratified samples. Importing numpy.random takes longer than a small fit.

def generate_uniforms(Py_ssize_t count):
    """Return the first `count` numbers of a fixed pseudo-random sequence in [0, 1)."""
    uniforms = np.empty(count)
    cdef double* out = <double*>get_writable_pointer(uniforms)
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = hash_to_uniform(i)
    return uniforms


def sample_stratified(row_ids, Py_ssize_t sample_size):
    """Split `row_ids` into `sample_size` equal ranges, and return one pseudo-random entry of each."""
    cdef const int32_t[:] population = row_ids
    cdef Py_ssize_t i, start, stop, population_size = population.shape[0]
    if sample_size >= population_size:
        return row_ids
    sample = np.empty(sample_size, np.int32)
    cdef int32_t* out = <int32_t*>get_writable_pointer(sample)
    for i in range(sample_size):
        start = i * population_size // sample_size
        stop = (i + 1) * population_size // sample_size
        out[i] = population[start + <Py_ssize_t>(hash_to_uniform(i) * (stop - start))]
    return sample
