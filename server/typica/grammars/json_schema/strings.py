"""Restates a string's `format` and `pattern` in terms that llguidance enforces."""

import re

from typica.grammars.json_schema.document import (
    Schema,
    SchemaError,
    add_constraint,
    types_of,
)
from typica.grammars.json_schema.formats import (
    BUILT_IN_FORMATS,
    FORMAT_PATTERNS,
    NARROWER_FORMATS,
    UNCHECKED_FORMATS,
)

# llguidance has no lookaround. But a lookahead that opens a pattern can be restated as
# a second pattern for the same string.
_OPENING_LOOKAHEAD = re.compile(
    r"\(\?=((?:[^()\[\\]|\\.|\[(?:[^\]\\]|\\.)*+\])*+)\)(?![?*{])"
)
# These negative lookaheads open zod's pattern for an email address and pydantic's for a
# decimal. Each is mapped to a plain pattern that means the same.
_NEGATIVE_LOOKAHEADS = {
    r"(?!\.)": r"^(?:[^.]|$)",
    r"(?!.*\.\.)": r"^(?:\.?[^.])*\.?$",
    r"(?!^[-+.]*$)": r"[^-+.\n]",
}

# zod's pattern for a duration has lookaheads inside it, so it is replaced as a whole.
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_DURATION_DATE = r"(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)"
_SECONDS = r"(?:\d+(?:[.,]\d+)?S)"
_DURATION_TIME = rf"(?:T(?:\d+H(?:\d+M)?{_SECONDS}?|\d+M{_SECONDS}?|{_SECONDS}))"
_DURATION = rf"P(?:\d+W|{_DURATION_DATE}{_DURATION_TIME}?|{_DURATION_TIME})"

# The group matches the start of a lookaround. The other alternatives pass over escapes
# and character classes, in which the same characters mean something else.
_LOOKAROUND_OR_SKIPPED = re.compile(r"(\(\?<?[=!])|\\.|\[(?:[^\]\\]|\\.)*+\]?")


def rewrite_string(schema: Schema) -> None:
    """Rewrites the `pattern` and the `format` of one subschema in place."""
    if "string" not in types_of((schema,)):
        schema.pop("format", None)
        return
    if isinstance(schema.get("pattern"), str):
        _rewrite_pattern(schema)
    if isinstance(schema.get("format"), str):
        _rewrite_format(schema)


def _rewrite_pattern(schema: Schema) -> None:
    if schema["pattern"] == _ZOD_DURATION:
        schema["pattern"] = f"^{_DURATION}$"
    _split_off_negative_lookaheads(schema)
    _split_off_positive_lookaheads(schema)
    pattern = schema["pattern"]
    if any(match[1] for match in _LOOKAROUND_OR_SKIPPED.finditer(pattern)):
        raise SchemaError(f"`pattern` has a lookahead or a lookbehind: {pattern[:100]}")


def _split_off_negative_lookaheads(schema: Schema) -> None:
    for lookahead, plain_pattern in _NEGATIVE_LOOKAHEADS.items():
        opening = f"^{lookahead}"
        if schema["pattern"].startswith(opening):
            schema["pattern"] = "^" + schema["pattern"].removeprefix(opening)
            _add_pattern(schema, plain_pattern)


def _split_off_positive_lookaheads(schema: Schema) -> None:
    pattern = schema["pattern"]
    if not pattern.startswith("^"):
        return
    offset = len("^")
    while lookahead := _OPENING_LOOKAHEAD.match(pattern, offset):
        _add_pattern(schema, f"^(?:{lookahead[1]})")
        offset = lookahead.end()
    schema["pattern"] = "^" + pattern[offset:]


def _rewrite_format(schema: Schema) -> None:
    given: str = schema.pop("format")
    name = NARROWER_FORMATS.get(given, given)
    if name in BUILT_IN_FORMATS:
        schema["format"] = name
    elif name in FORMAT_PATTERNS:
        _add_pattern(schema, f"^(?:{FORMAT_PATTERNS[name]})$")
    elif name not in UNCHECKED_FORMATS and "pattern" not in schema:
        # With a pattern an unknown format passes, as zod gives one to each of its own.
        raise SchemaError(
            f"`format` is `{name[:100]}`, which is not known. "
            "Give a `pattern` beside it"
        )


def _add_pattern(schema: Schema, pattern: str) -> None:
    """Makes a string match this pattern, as well as any that the schema has already."""
    if "pattern" in schema:
        add_constraint(schema, {"pattern": pattern})
    else:
        schema["pattern"] = pattern
