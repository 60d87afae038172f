"""The parameters of the haversine metric: the input unit, the sphere's radius and the order of the coordinates."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from knn_fast._typing import Float64Array
from knn_fast._utils.validation import is_one_of

ANGLE_TOLERANCE = 1e-6  # relative; accepts pi / 2 and 2 pi after rounding to float32

_RADIANS_PER_UNIT = {"radians": 1.0, "degrees": math.pi / 180}
_MIN_RADIUS, _MAX_RADIUS = 1e-100, 1e100  # neither a distance nor its lower bound can overflow
_LATITUDE_WORDS = frozenset({"lat", "latitude"})
_LONGITUDE_WORDS = frozenset({"lon", "lng", "long", "longitude"})


class Sphere(NamedTuple):
    """The kernels read these fields by name."""

    radians_per_unit: float = 1.0
    radius: float = 1.0
    latitude_column: int = 0

    def compute_max_magnitude(self) -> Float64Array:
        """Return the largest valid absolute value of each column."""
        max_radians = np.roll([math.pi / 2, 2 * math.pi], self.latitude_column)
        return np.asarray(max_radians * (1 + ANGLE_TOLERANCE) / self.radians_per_unit)


def resolve_sphere(params: Mapping[str, Any]) -> Sphere:
    """Validate the `metric_params` of the haversine metric."""
    unit = params.get("unit", "radians")
    if not is_one_of(unit, tuple(_RADIANS_PER_UNIT)):
        raise ValueError(f"metric_params['unit'] must be 'radians' or 'degrees', not {unit!r}")
    radius = params.get("radius", 1)
    if not isinstance(radius, Real) or not _MIN_RADIUS <= float(radius) <= _MAX_RADIUS:
        raise ValueError(
            f"metric_params['radius'] must be a number from {_MIN_RADIUS} to {_MAX_RADIUS}, not {radius!r}"
        )
    latitude_column = params.get("latitude_column", 0)
    if not isinstance(latitude_column, Integral) or int(latitude_column) not in (0, 1):
        raise ValueError(f"metric_params['latitude_column'] must be 0 or 1, not {latitude_column!r}")
    return Sphere(_RADIANS_PER_UNIT[unit], float(radius), int(latitude_column))


def is_longitude_first(column_names: Sequence[str | int] | None) -> bool:
    """Return whether the names, such as "pickup_lng" and "pickupLat", give the order (longitude, latitude)."""
    if column_names is None or len(column_names) != 2:
        return False
    first_name, second_name = map(str, column_names)
    first_score, second_score = _score_latitude_name(first_name), _score_latitude_name(second_name)
    if first_score == second_score == 0:
        if "x" in _split_words(first_name) and "y" in _split_words(second_name):
            raise ValueError(
                f"The columns {first_name!r} and {second_name!r} do not show which is the latitude. Set "
                f"metric_params['latitude_column'] to 1 if it is {second_name!r}, as in most map data, or else to 0."
            )
        # Names such as "gpslon" have no word boundary. One substring may be chance, as in "flat", so both must match.
        return re.search("lon|lng", first_name.lower()) is not None and "lat" in second_name.lower()
    return first_score < second_score


def _score_latitude_name(name: str) -> int:
    """Return 1 for the name of a latitude, -1 for that of a longitude, and 0 for one with both words or neither."""
    words = _split_words(name)
    return bool(words & _LATITUDE_WORDS) - bool(words & _LONGITUDE_WORDS)


def _split_words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
