"""CPU features and the floating-point mode. It is compiled without instruction-set flags, to run on any processor."""

cdef extern from "<fenv.h>":
    ctypedef struct fenv_t:
        pass
    const fenv_t* FE_DFL_ENV
    int fegetenv(fenv_t* environment)
    int fesetenv(const fenv_t* environment)

cdef extern from "<float.h>":
    const double DBL_TRUE_MIN

cdef extern from "probe.h":
    bint has_avx2()
    bint has_avxvnni()
    bint has_avx512()
    bint has_neon()


def get_instruction_sets():
    """Return the names of the instruction sets that this machine supports, fastest first."""
    is_supported = {
        "avx512": has_avx512(), "avxvnni": has_avxvnni(), "avx2": has_avx2(), "neon": has_neon(), "portable": True
    }
    return [name for name in is_supported if is_supported[name]]


def is_flushing_subnormals():
    """Return whether this thread treats subnormal operands or results as 0."""
    cdef volatile double smallest = DBL_TRUE_MIN  # volatile, so that the sum is computed at run time
    return smallest + smallest == 0


def call_in_default_float_environment(function):
    """Return `function()`, computed in the default floating-point environment. Then restore this thread's."""
    cdef fenv_t saved_environment
    fegetenv(&saved_environment)
    fesetenv(FE_DFL_ENV)
    try:
        return function()
    finally:
        fesetenv(&saved_environment)
