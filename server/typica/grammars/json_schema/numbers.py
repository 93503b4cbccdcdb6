"""Keeps a schema's numbers exact, although llguidance reads each as a 64-bit float."""

import math
from typing import Any

from typica.grammars.json_schema.document import Schema, SchemaError, listed_values

# A float holds every integer below this exactly.
_EXACT_LIMIT = 2**53
# This is the last float within int64. llguidance writes no bounded number beyond it.
_LARGEST = 2**63 - 1024
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")


def rewrite_numbers(schema: Schema) -> None:
    """Rounds large bounds inwards, and refuses constants that a float would change."""
    _refuse_inexact_constants(schema)
    # A large bound with no opposite may leave a range that is mostly beyond int64, so
    # it is given one.
    for keyword in _UPPER_BOUNDS:
        if _is_large(schema.get(keyword)):
            schema[keyword] = _round_down(schema[keyword], keyword)
            if schema[keyword] < 0 and schema.keys().isdisjoint(_LOWER_BOUNDS):
                schema["minimum"] = -_LARGEST
    for keyword in _LOWER_BOUNDS:
        if _is_large(schema.get(keyword)):
            schema[keyword] = _round_up(schema[keyword], keyword)
            if schema[keyword] > 0 and schema.keys().isdisjoint(_UPPER_BOUNDS):
                schema["maximum"] = _LARGEST


def _refuse_inexact_constants(schema: Schema) -> None:
    for value in listed_values((schema,)) or []:
        if isinstance(value, int) and (abs(value) > _LARGEST or float(value) != value):
            keyword = "const" if "const" in schema else "enum"
            raise SchemaError(
                f"`{keyword}` holds an integer too large to be written exactly"
            )


def _is_large(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) >= _EXACT_LIMIT


def _round_up(bound: float, keyword: str) -> int:
    """Returns the nearest float that allows no more than this lower bound does."""
    return -_round_down(-bound, keyword)


def _round_down(bound: float, keyword: str) -> int:
    """Returns the nearest float that allows no more than this upper bound does."""
    if bound <= -_LARGEST:
        raise SchemaError(f"`{keyword}` leaves only numbers beyond the range of int64")
    if bound > _LARGEST:
        return _LARGEST
    nearest = float(bound)
    # llguidance moves an exclusive bound by 1, which does not change so large a float.
    if nearest > bound or keyword.startswith("exclusive"):
        nearest = math.nextafter(nearest, -math.inf)
    return int(nearest)
