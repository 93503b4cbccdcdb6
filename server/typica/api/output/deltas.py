"""Adds up the deltas of a stream, as a client would, to make a whole reply."""

from typing import Any

Delta = dict[str, Any]


class _StringPieces(list[str]):
    """Holds a string as its pieces. Appending to a real one takes quadratic time."""


def add_delta(total: Delta, delta: Delta) -> None:
    """Adds `delta` to `total`, in place.

    Strings and lists are concatenated, and objects are added key by key. Of any other
    values, the first that is not None stays.
    """
    for key, value in delta.items():
        if total.get(key) is None:
            total[key] = _starting_total(value)
        if isinstance(value, str):
            total[key].append(value)
        elif isinstance(value, list):
            total[key].extend(value)
        elif isinstance(value, dict):
            add_delta(total[key], value)


def join_strings(total: Any) -> Any:
    """Returns the finished sum, in which each string is joined from its pieces."""
    if isinstance(total, dict):
        return {key: join_strings(value) for key, value in total.items()}
    if isinstance(total, _StringPieces):
        return "".join(total)
    return total


def _starting_total(value: Any) -> Any:
    if isinstance(value, str):
        return _StringPieces()
    if isinstance(value, list):
        return []
    if isinstance(value, dict):
        return {}
    return value
