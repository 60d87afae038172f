"""Protection from flush-to-zero mode, which loading a library compiled with -ffast-math can enable for a thread.

In that mode subnormal numbers count as 0, which changes distances and invalidates the lower bounds.
"""

from collections.abc import Callable
from functools import wraps

from knn_fast._kernels import call_in_default_float_environment, is_flushing_subnormals


def preserve_subnormals[**Params, ResultT](function: Callable[Params, ResultT]) -> Callable[Params, ResultT]:
    """Run `function` without flush-to-zero mode, and then restore the caller's mode."""

    @wraps(function)
    def call_function(*args: Params.args, **kwargs: Params.kwargs) -> ResultT:
        if is_flushing_subnormals():
            return call_in_default_float_environment(lambda: function(*args, **kwargs))
        return function(*args, **kwargs)

    return call_function
