"""Keeps a schema's numbers within what llguidance holds exactly. It reads each as a 64-bit float."""

import math
from typing import Any

from typica.grammars.json_schema.document import Schema, SchemaError, listed_values

_EXACT = 2**53  # every integer below this is a float
_LARGEST = (
    2**63 - 1024
)  # the last float within int64, past which llguidance writes no bounded number
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")


def rewrite_numbers(schema: Schema) -> None:
    for value in listed_values((schema,)) or []:
        if isinstance(value, int) and (abs(value) > _LARGEST or float(value) != value):
            keyword = "const" if "const" in schema else "enum"
            raise SchemaError(
                f"`{keyword}` holds an integer too large to be written exactly"
            )
    for keyword in _UPPER_BOUNDS:
        if _is_large(schema.get(keyword)):
            schema[keyword] = _float_below(schema[keyword], keyword)
            if schema[keyword] < 0 and schema.keys().isdisjoint(_LOWER_BOUNDS):
                schema["minimum"] = -_LARGEST
    for keyword in _LOWER_BOUNDS:
        if _is_large(schema.get(keyword)):
            schema[keyword] = -_float_below(-schema[keyword], keyword)
            if schema[keyword] > 0 and schema.keys().isdisjoint(_UPPER_BOUNDS):
                schema["maximum"] = _LARGEST


def _is_large(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) >= _EXACT


def _float_below(bound: float, keyword: str) -> int:
    """The nearest float that allows no more than this upper bound does."""
    if bound <= -_LARGEST:
        raise SchemaError(f"`{keyword}` leaves only numbers beyond the range of int64")
    if bound > _LARGEST:
        return _LARGEST
    nearest = float(bound)
    # llguidance adds or subtracts 1 for an exclusive bound, which a float this large does not feel.
    if nearest > bound or keyword.startswith("exclusive"):
        nearest = math.nextafter(nearest, -math.inf)
    return int(nearest)
