"""Validation of scalar parameters. Each rule is written here once, and looked up by the parameter's name."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np


class _Rule(NamedTuple):
    is_valid: Callable[[object], bool]
    description: str


# The tests for Integral and Real are slow, so the usual concrete type comes first.
def is_positive_integer(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool) and int(value) > 0


def is_one_of(value: object, choices: tuple[str, ...]) -> bool:
    return isinstance(value, str) and value in choices


def _is_neighbor_count(value: object) -> bool:
    return value is None or is_positive_integer(value) or is_one_of(value, ("sqrt",))


def _is_radius(value: object) -> bool:
    return value is None or (isinstance(value, (float, Real)) and float(value) >= 0)


def _is_signed_radius(value: object) -> bool:
    return value is None or (isinstance(value, (float, Real)) and not math.isnan(value))


def _is_temperature(value: object) -> bool:
    return isinstance(value, (float, Real)) and 0 < float(value) < math.inf


def _is_job_count(value: object) -> bool:
    return value is None or (isinstance(value, Integral) and value != 0)


def _is_contamination(value: object) -> bool:
    return is_one_of(value, ("auto",)) or (isinstance(value, (float, Real)) and 0 < float(value) <= 0.5)


def _make_choice_rule(*choices: str) -> _Rule:
    return _Rule(lambda value: is_one_of(value, choices), f"one of {', '.join(choices)}")


_BOOLEAN_RULE = _Rule(lambda value: isinstance(value, bool | np.bool_), "True or False")

_RULES = {
    "add_indicator": _BOOLEAN_RULE,
    "algorithm": _make_choice_rule("auto", "brute", "kd_tree", "ball_tree"),
    "contamination": _Rule(_is_contamination, '"auto" or a number in (0, 0.5]'),
    "copy": _BOOLEAN_RULE,
    "include_ties": _BOOLEAN_RULE,
    "keep_empty_features": _BOOLEAN_RULE,
    "leaf_size": _Rule(is_positive_integer, "an integer > 0"),
    "max_distance": _Rule(_is_radius, "None or a number >= 0"),
    "mode": _make_choice_rule("connectivity", "distance"),
    "n_jobs": _Rule(_is_job_count, "None or a non-zero integer"),
    "n_neighbors": _Rule(_is_neighbor_count, 'an integer > 0 or "sqrt"'),
    "novelty": _BOOLEAN_RULE,
    "radius": _Rule(_is_radius, "a number >= 0"),
    "temperature": _Rule(_is_temperature, "a finite number > 0"),
    "tie_break": _make_choice_rule("label", "nearest"),
    "verbose": _Rule(lambda value: isinstance(value, (int, Integral, np.bool_)), "True or False"),
}
_SIGNED_METRIC_RULES = _RULES | {
    "max_distance": _Rule(_is_signed_radius, "None or a number"),
    "radius": _Rule(_is_signed_radius, "a number"),
}


def validate_param(name: str, value: object, is_signed: bool = False) -> None:
    """Raise a ValueError if `value` breaks the rule of the parameter `name`. `is_signed`: distances may be negative."""
    rule = (_SIGNED_METRIC_RULES if is_signed else _RULES)[name]
    if not rule.is_valid(value):
        raise ValueError(f"{name} must be {rule.description}, not {value!r}.")


def validate_params(params: Mapping[str, object], is_signed: bool = False) -> None:
    """Validate each entry of `params` that has a rule, and ignore the others."""
    for name in _RULES:
        if name in params:
            validate_param(name, params[name], is_signed)
