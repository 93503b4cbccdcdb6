"""Looks up the values in a GGUF header, and checks the type of each."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from typica.errors import TypicaError
from typica.gguf_files.errors import corrupt

T = TypeVar("T")

# This is more than any model's context, vocabulary or width.
_LARGEST_COUNT = 2**24


class Metadata:
    """A lookup with no default refuses a file that lacks the key."""

    def __init__(self, file: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.file = file
        self._values = values
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def section(self, name: str) -> "Metadata":
        """Returns the keys that start with a name and a dot, without those."""
        return Metadata(self.file, self._values, f"{self._prefix}{name}.")

    def text(self, key: str, default: str | None = None) -> str:
        return self._value(key, str, default)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._value(key, bool, default)

    def integer(self, key: str, default: int | None = None) -> int:
        return self._value(key, int, default)

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.integer(key, default)
        if not least <= value <= _LARGEST_COUNT:
            raise self.refusal(key, f"is {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a number that is finite and not negative."""
        value = self._value(key, float, default)
        if not 0 <= value < math.inf:
            raise self.refusal(key, f"is {value}")
        return value

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        return self._value(key, list, default)

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(self._prefix + key), np.ndarray)

    def numbers(self, key: str, length: int) -> list[Any]:
        array = self._value(key, np.ndarray)
        if len(array) < length:
            raise self.refusal(key, f"has {len(array)} of its {length} items")
        return array[:length].tolist()

    def refusal(self, key: str, fault: str) -> TypicaError:
        return corrupt(self.file, f"its {self._prefix}{key} {fault}")

    def _value(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._values.get(self._prefix + key, default)
        if value is None:
            raise self.refusal(key, "is missing")
        if not isinstance(value, kind):
            raise self.refusal(key, "has the wrong type")
        return value
