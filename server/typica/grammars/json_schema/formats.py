"""Lists the known values of `format`, with a pattern for each that needs one."""

# llguidance enforces these formats itself.
BUILT_IN_FORMATS = frozenset(["duration", "email", "hostname", "ipv6", "uri"])
# Any string fits these formats.
UNCHECKED_FORMATS = frozenset(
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
NARROWER_FORMATS = {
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


def _ipv6_groups(most: int) -> str:
    """Returns a pattern for at most this many groups of an IPv6 address."""
    if most == 0:
        return ""
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?"


_SHORTENED_IPV6 = "|".join(
    f"{_ipv6_groups(before)}::{_ipv6_groups(7 - before)}" for before in range(8)
)
_IPV6 = f"(?:{_GROUP}(?::{_GROUP}){{7}}|{_SHORTENED_IPV6})"
_IPV6_INTERFACE = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"


def _ipv4_network(prefix: int) -> str:
    """Returns a pattern for the networks whose bits after `prefix` are all zero."""
    whole_octets, extra_bits = divmod(prefix, 8)
    octets = [_OCTET] * whole_octets
    if len(octets) < 4:
        step = 2 ** (8 - extra_bits)
        values = "|".join(str(value) for value in range(0, 256, step))
        octets.append(f"(?:{values})")
    octets += ["0"] * (4 - len(octets))
    return r"\.".join(octets) + f"/{prefix}"


_IPV4_NETWORK = "|".join(_ipv4_network(prefix) for prefix in range(33))
# The bits after the prefix must be zero, so only prefixes of whole groups are allowed.
_IPV6_SUBNETS = [f"{_ipv6_groups(groups)}::/{16 * groups}" for groups in range(8)]
_IPV6_NETWORK = "|".join([*_IPV6_SUBNETS, f"{_IPV6}/128"])


def _base64(digit: str) -> str:
    """Returns a pattern for padded base64, in which the unused last bits are zero."""
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: int) -> str:
    version_field = f"{version}{_HEX}{{3}}"
    variant_field = f"[89abAB]{_HEX}{{3}}"
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version_field}-{variant_field}-{_HEX}{{12}}"


_URI_CHARACTER = f"(?:[A-Za-z0-9._~!$&'()*+,;=@-]|%{_HEX}{{2}})"
_URI_TAIL = f"(?:{_URI_CHARACTER}|[/:?])*"
_URI_ORIGIN = "[a-z][a-z0-9+.-]*://[A-Za-z0-9.-]+(?::[0-9]{1,4})?"
_URI_START = f"{_URI_ORIGIN}/|/?{_URI_CHARACTER}+/|/"
_URI_SEGMENTS = f"(?:{_URI_CHARACTER}(?:{_URI_CHARACTER}|[/:])*)?"
_URI_PATH = f"(?:{_URI_START}){_URI_SEGMENTS}|{_URI_CHARACTER}*"
_URI_REFERENCE = rf"(?:{_URI_PATH})(?:\?{_URI_TAIL})?(?:#{_URI_TAIL})?"

# llguidance's own dates and times are too loose. They allow the year 0, 29 February in
# every year, and a 60th second.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_UP_TO_28TH = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
_29TH_OR_30TH = "(?:0[13-9]|1[0-2])-(?:29|30)"
_31ST = "(?:0[13578]|1[02])-31"
_MONTH_AND_DAY = f"(?:{_UP_TO_28TH}|{_29TH_OR_30TH}|{_31ST})"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"

FORMAT_PATTERNS = {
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
