"""Spells text and sets of characters in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable


def literal(text: str) -> str:
    """Returns a Lark string that matches exactly this text."""
    # JSON may hold the DEL character unescaped, but Lark may not.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def character_class(ranges: Iterable[tuple[int, int]]) -> str:
    """Returns a class of these ranges, each given as its first and last code point."""
    spans = []
    for low, high in ranges:
        if low == high:
            spans.append(_escape(low))
        else:
            spans.append(f"{_escape(low)}-{_escape(high)}")
    return f"/[{''.join(spans)}]/"


def _escape(code_point: int) -> str:
    character = chr(code_point)
    return character if character.isalnum() else f"\\x{{{code_point:x}}}"
