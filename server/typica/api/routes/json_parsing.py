"""Parses JSON, but refuses a body past the limits before it becomes Python objects."""

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from typica.errors import RequestError
from typica.settings import Settings

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}:'))
_DEPTH_CHANGE_BY_BYTE = np.zeros(256, np.int8)
_DEPTH_CHANGE_BY_BYTE[list(b"[{")] = 1
_DEPTH_CHANGE_BY_BYTE[list(b"]}")] = -1


def parse_json(data: bytes, settings: Settings) -> Any:
    _check_complexity(data, settings)
    try:
        value = json.loads(data.decode("utf-8-sig"))
        if _SURROGATE_ESCAPE.search(data):
            # Python reads a lone surrogate without complaint, but cannot encode it.
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        message = (
            "The body holds a lone surrogate, half of a character: "
            "text was cut mid-emoji."
        )
        raise RequestError(message, code="invalid_json") from None
    except ValueError as error:
        message = f"The body is not valid JSON in UTF-8: {error}."
        raise RequestError(message, code="invalid_json") from None
    return value


def _check_complexity(data: bytes, settings: Settings) -> None:
    # Commas and brackets in strings count too, because tool arguments and schemas may
    # come as JSON within a string.
    values = data.count(b",") + data.count(b"[") + data.count(b"{")
    if values > settings.max_json_values:
        raise _too_complex(
            f"The body has more than {settings.max_json_values} values "
            "(--max-json-values)."
        )

    depth_changes = _depth_changes(data)
    members = np.count_nonzero(depth_changes >= 0)
    if members > settings.max_json_members:
        raise _too_complex(
            f"The body has more than {settings.max_json_members} objects, arrays and "
            "keys (--max-json-members)."
        )

    depth = depth_changes.cumsum(dtype=np.int32).max(initial=0)
    if depth > settings.max_json_depth:
        raise _too_complex(
            f"The body is nested more than {settings.max_json_depth} deep "
            "(--max-json-depth)."
        )


def _depth_changes(data: bytes) -> NDArray[np.int8]:
    """Returns 1 for each opening bracket, -1 for each closing one and 0 for each colon.

    Those inside strings are left out.
    """
    # Once the escapes are gone, each quote starts or ends a string.
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
    is_quote = marks == ord('"')
    is_in_string = np.logical_xor.accumulate(is_quote)
    is_in_string |= is_quote
    return _DEPTH_CHANGE_BY_BYTE[marks[~is_in_string]]


def _too_complex(message: str) -> RequestError:
    return RequestError(message, code="body_too_complex")
