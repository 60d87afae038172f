"""The module name under which public classes and functions are pickled and displayed."""


def set_public_module[TargetT](target: TargetT) -> TargetT:
    """Make pickles refer to `target` as ``knn_fast.NAME``, so that they survive a move of its private module."""
    target.__module__ = "knn_fast"
    return target
