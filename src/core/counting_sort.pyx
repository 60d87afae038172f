# The phases of a stable counting sort. The caller computes the prefix sums between the first two, so that several
# threads can each take a range of the keys. Those two see only a key's bucket, which is `key >> shift`. The third
# sorts each bucket by the remaining bits (MSD radix sort).

def count_keys(const int32_t[::1] keys, int shift, int64_t[::1] counts):
    """Add the number of keys in each bucket to counts[bucket]."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(keys.shape[0]):
            counts[keys[i] >> shift] += 1


def scatter_by_key(const int32_t[::1] keys, int shift, int32_t start, int64_t[::1] cursors, int32_t[::1] order):
    """For each i, write `start + i` to order[cursors[keys[i] >> shift]] and increment that cursor."""
    cdef Py_ssize_t i, bucket, cursor
    with nogil:
        for i in range(keys.shape[0]):
            bucket = keys[i] >> shift
            cursor = cursors[bucket]
            cursors[bucket] = cursor + 1
            order[cursor] = start + i


def sort_buckets(
    const int32_t[::1] keys, int shift, const int64_t[::1] bucket_offsets, int32_t[::1] order, int64_t[:, ::1] key_stops
):
    """Sort each range of `order` in `bucket_offsets` by the low `shift` bits of the keys.

    key_stops[bucket, low bits] must be 0, and receives the index in `order` after the last item with that key.
    """
    cdef Py_ssize_t bucket, i, start, count, cursor, max_count = 0, bucket_count = key_stops.shape[0]
    for bucket in range(bucket_count):
        max_count = max(max_count, bucket_offsets[bucket + 1] - bucket_offsets[bucket])
    cdef Scratch scratch = Scratch()
    cdef int32_t* items = <int32_t*>scratch.allocate(2 * max_count * sizeof(int32_t))
    cdef int32_t* low_keys = items + max_count
    cdef int32_t low_mask = (1 << shift) - 1
    cdef int64_t* cursors
    with nogil:
        for bucket in range(bucket_count):
            cursors = &key_stops[bucket, 0]
            start = bucket_offsets[bucket]
            count = bucket_offsets[bucket + 1] - start
            for i in range(count):
                items[i] = order[start + i]
                low_keys[i] = keys[items[i]] & low_mask
            for i in range(count):
                cursors[low_keys[i]] += 1
            cursor = start
            for i in range(key_stops.shape[1]):
                cursors[i], cursor = cursor, cursor + cursors[i]
            for i in range(count):
                cursor = cursors[low_keys[i]]
                cursors[low_keys[i]] = cursor + 1
                order[cursor] = items[i]
