"""Spells text and sets of characters in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable


def literal(text: str) -> str:
    # JSON may hold DEL as it is, and Lark may not.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def character_class(ranges: Iterable[tuple[int, int]]) -> str:
    """Each range is a first and a last code point."""
    spans = [
        _escape(low) if low == high else f"{_escape(low)}-{_escape(high)}"
        for low, high in ranges
    ]
    return f"/[{''.join(spans)}]/"


def _escape(code_point: int) -> str:
    character = chr(code_point)
    return character if character.isalnum() else f"\\x{{{code_point:x}}}"
