"""The most recent predictors of a fitted state, because creating one costs as much as a one-row search."""

from typing import Any, Self

type Settings = tuple[object, ...]
"""The attributes of an estimator that determine a predictor. They are compared by identity."""


class PredictorCache:
    """Each entry is the settings and their `Predictor`. It is replaced in one step, so threads may share the cache.

    The cache belongs to the state, so that a query changes no attribute of an estimator, and a new fit discards it.
    """

    __slots__ = ("search_entry", "vote_entry")

    def __init__(self) -> None:
        self.search_entry: tuple[Settings, Any] = (), None
        self.vote_entry: tuple[Settings, Any] = (), None

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """A pickle or a copy is empty."""
        return type(self), ()
