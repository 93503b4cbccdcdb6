"""Restates a string's `format` and `pattern` in terms that llguidance enforces."""

import re

from typica.grammars.json_schema.document import (
    Schema,
    SchemaError,
    add_constraint,
    types_of,
)

_BUILT_IN = frozenset(["duration", "email", "hostname", "ipv6", "uri"])
# Any string fits these.
_ANNOTATIONS = frozenset(
    [
        "binary",
        "password",
        "path",
        "file-path",
        "directory-path",
        "int32",
        "int64",
        "float",
        "double",
    ]
)
# Whatever fits the built-in format on the right fits the one on the left.
_NARROWER = {
    "idn-email": "email",
    "idn-hostname": "hostname",
    "iri": "uri",
    "multi-host-uri": "uri",
    "name-email": "email",
    "url": "uri",
}

_HEX = "[0-9a-fA-F]"
_UUID = f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_IPV4_INTERFACE = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORTENED_IPV6 = "|".join(
    f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)
)
_IPV6 = f"(?:{_GROUP}(?::{_GROUP}){{7}}|{_SHORTENED_IPV6})"
_IPV6_INTERFACE = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"


def _ipv4_network(prefix: int) -> str:
    """The bits after the prefix are zero."""
    whole, bits = divmod(prefix, 8)
    partial = "|".join(map(str, range(0, 256, 256 >> bits)))
    octets = [*[_OCTET] * whole, f"(?:{partial})", "0", "0", "0"][:4]
    return r"\.".join(octets) + f"/{prefix}"


_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
# Only prefixes that end with a group, since the bits after the prefix must be zero.
_IPV6_NETWORK = "|".join(
    [*(f"{_groups(count)}::/{16 * count}" for count in range(8)), f"{_IPV6}/128"]
)


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: int) -> str:
    return (
        f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
    )


_URI_CHARACTER = f"(?:[A-Za-z0-9._~!$&'()*+,;=@-]|%{_HEX}{{2}})"
_URI_TAIL = f"(?:{_URI_CHARACTER}|[/:?])*"
_URI_START = (
    f"[a-z][a-z0-9+.-]*://[A-Za-z0-9.-]+(?::[0-9]{{1,4}})?/|/?{_URI_CHARACTER}+/|/"
)
_URI_PATH = (
    f"(?:{_URI_START})(?:{_URI_CHARACTER}(?:{_URI_CHARACTER}|[/:])*)?|{_URI_CHARACTER}*"
)
_URI_REFERENCE = rf"(?:{_URI_PATH})(?:\?{_URI_TAIL})?(?:#{_URI_TAIL})?"

# llguidance's own dates and times allow the year 0, 29 February in every year, and a 60th second.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"

_PATTERNS = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}",
    "time": _TIME,
    "ipv4": _IPV4,
    "guid": _UUID,
    "uuid": _UUID,
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv4network": _IPV4_NETWORK,
    "ipv6interface": _IPV6_INTERFACE,
    "ipv6network": _IPV6_NETWORK,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "iri-reference": _URI_REFERENCE,
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "uri-reference": _URI_REFERENCE,
}

# llguidance has no lookaround. A lookahead that opens a pattern is a second pattern for the same string.
_OPENING_LOOKAHEAD = re.compile(
    r"\(\?=((?:[^()\[\\]|\\.|\[(?:[^\]\\]|\\.)*+\])*+)\)(?![?*{])"
)
# These negative ones open zod's pattern for an email address and pydantic's for a decimal.
_NEGATIVE_LOOKAHEADS = {
    r"(?!\.)": r"^(?:[^.]|$)",
    r"(?!.*\.\.)": r"^(?:\.?[^.])*\.?$",
    r"(?!^[-+.]*$)": r"[^-+.\n]",
}
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
_DURATION_DATE = r"(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)"
_SECONDS = r"(?:\d+(?:[.,]\d+)?S)"
_DURATION_TIME = rf"(?:T(?:\d+H(?:\d+M)?{_SECONDS}?|\d+M{_SECONDS}?|{_SECONDS}))"
_DURATION = rf"P(?:\d+W|{_DURATION_DATE}{_DURATION_TIME}?|{_DURATION_TIME})"
_LOOKAROUND_OR_SKIPPED = re.compile(r"(\(\?<?[=!])|\\.|\[(?:[^\]\\]|\\.)*+\]?")


def rewrite_string(schema: Schema) -> None:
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
    for lookahead, plain in _NEGATIVE_LOOKAHEADS.items():
        if schema["pattern"].startswith(f"^{lookahead}"):
            schema["pattern"] = "^" + schema["pattern"].removeprefix(f"^{lookahead}")
            _add_pattern(schema, plain)
    start = 1  # past the `^`
    while schema["pattern"].startswith("^") and (
        ahead := _OPENING_LOOKAHEAD.match(schema["pattern"], start)
    ):
        _add_pattern(schema, f"^(?:{ahead[1]})")
        start = ahead.end()
    if start > 1:
        schema["pattern"] = "^" + schema["pattern"][start:]
    if any(match[1] for match in _LOOKAROUND_OR_SKIPPED.finditer(schema["pattern"])):
        raise SchemaError(
            f"`pattern` has a lookahead or a lookbehind: {schema['pattern'][:100]}"
        )


def _rewrite_format(schema: Schema) -> None:
    given: str = schema.pop("format")
    name = _NARROWER.get(given, given)
    if name in _BUILT_IN:
        schema["format"] = name
    elif name in _PATTERNS:
        _add_pattern(schema, f"^(?:{_PATTERNS[name]})$")
    elif (
        name not in _ANNOTATIONS and "pattern" not in schema
    ):  # zod gives each of its own a pattern
        raise SchemaError(
            f"`format` is `{name[:100]}`, which is not known. Give a `pattern` beside it"
        )


def _add_pattern(schema: Schema, pattern: str) -> None:
    if "pattern" in schema:
        add_constraint(schema, {"pattern": pattern})
    else:
        schema["pattern"] = pattern
