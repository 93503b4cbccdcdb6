"""Writes docs/fields.md and docs/options.md from the declarations of the fields."""

import json
from pathlib import Path

from pydantic import AliasChoices, BaseModel

from typica.api.schemas.base import accepted_names
from typica.api.schemas.chat import ChatBody
from typica.api.schemas.completions import CompletionBody
from typica.api.schemas.unsupported_fields import IGNORED, UNSUPPORTED
from typica.sampling.params import SamplingParams
from typica.settings import Settings

NOTICE = "<!-- Written by `make docs`. Change the declarations, not this page. -->"
NAMED_BOUNDS = {2**31: "2³¹", 2**64: "2⁶⁴", -(2**63): "−2⁶³"}
BOUND_PREFIXES = {
    "minimum": "",
    "exclusiveMinimum": "above ",
    "maximum": "to ",
    "exclusiveMaximum": "to under ",
}


def table(titles, rows):
    rule = ["---"] * len(titles)
    lines = [f"| {' | '.join(cells)} |" for cells in [titles, rule, *rows]]
    return "\n".join(lines)


def code_list(items):
    return ", ".join(f"`{item}`" for item in items)


def description(field):
    return " ".join(field.description.split())


def description_with_aliases(field):
    text = description(field)
    if isinstance(field.validation_alias, AliasChoices):
        _, *aliases = field.validation_alias.choices
        if aliases:
            text += f" Also {code_list(aliases)}."
    return text


def default(field):
    if field.is_required():
        return "required"
    value = field.default
    if value is None:
        return ""
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_none=True)
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"`{json.dumps(value)}`"


def allowed_range(schema):
    """Describes the bounds in a field's JSON Schema, such as "0 to 1"."""
    if "anyOf" in schema:
        schema = schema["anyOf"][0]
    words = []
    for key, prefix in BOUND_PREFIXES.items():
        if key in schema:
            bound = schema[key]
            words.append(prefix + NAMED_BOUNDS.get(bound, f"{bound:.10g}"))
    return " ".join(words)


def field_rows():
    """Returns a row for each field. One that is alike on both routes appears once."""
    bodies = {"completions": CompletionBody, "chat": ChatBody}
    where_by_row = {}
    for route, body in bodies.items():
        properties = body.model_json_schema()["properties"]
        for name, field in body.model_fields.items():
            row = (
                f"`{name}`",
                allowed_range(properties[name]),
                default(field),
                description_with_aliases(field),
            )
            if name in SamplingParams.model_fields:
                where_by_row[row] = "sampling"
            elif row in where_by_row:
                where_by_row[row] = "both"
            else:
                where_by_row[row] = route
    return [(name, where, *rest) for (name, *rest), where in where_by_row.items()]


def flags(name, field):
    if name == "model":
        return "`MODEL`"
    dashed = name.replace("_", "-")
    if field.default is True:
        return f"`--{dashed}`, `--no-{dashed}`"
    return f"`--{dashed}`"


def fields_page():
    unsupported = [
        (f"`{name}`", code_list(json.dumps(value) for value in off_values))
        for name, off_values in sorted(UNSUPPORTED.items())
        if name not in accepted_names(SamplingParams)
    ]
    return f"""# Request fields

{NOTICE}

Every field of `/v1/completions` and `/v1/chat/completions`. Those marked *sampling* \
work on both routes
and in [presets](presets.md), and their default is their off value. \
[The API](api.md#fields) says how fields
are read, and [Sampling](sampling.md) gives the exact rules.

{table(["field", "where", "range", "default", "meaning"], field_rows())}

## Other servers' options

Where they are not a field above, these are accepted at an off value, and otherwise \
refused by name.

{table(["option", "off"], unsupported)}

These change nothing, and are accepted at any value: {code_list(sorted(IGNORED))}.
"""


def options_page():
    rows = [
        (flags(name, field), default(field), description(field))
        for name, field in Settings.model_fields.items()
    ]
    return f"""# Options of `typica serve`

{NOTICE}

Each is also a variable: `--max-model-len` is `TYPICA_MAX_MODEL_LEN`, and `MODEL` is \
`TYPICA_MODEL`. An
option wins over its variable, and an empty variable counts as unset. The variable of \
a repeatable option
holds its values with commas between. GB and MB are powers of two.

{table(["option", "default", "meaning"], rows)}
"""


PAGES = {
    Path(__file__).with_name("fields.md"): fields_page,
    Path(__file__).with_name("options.md"): options_page,
}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page(), "utf-8")
