"""Writes docs/fields.md and docs/options.md from the declarations of the fields."""

import json
from pathlib import Path

from pydantic import AliasChoices

from typica.api.chat_schemas import ChatBody
from typica.api.completions import CompletionBody
from typica.api.foreign_fields import IGNORED, UNSUPPORTED
from typica.sampling.params import SamplingParams
from typica.settings import Settings

NOTICE = "<!-- Written by `make docs`. Change the declarations, not this page. -->"


def table(titles, rows):
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [titles, ["---"] * len(titles), *rows]
    )


def description(field):
    return " ".join(field.description.split())


def default(field):
    if field.is_required():
        return "required"
    value = (
        field.default.model_dump(exclude_none=True)
        if hasattr(field.default, "model_dump")
        else field.default
    )
    return (
        ""
        if value is None
        else f"`{json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)}`"
    )


def number(bound):
    return {2**31: "2³¹", 2**64: "2⁶⁴", -(2**63): "−2⁶³"}.get(bound) or f"{bound:.10g}"


def span(schema):
    schema = schema.get("anyOf", [schema])[0]
    words = {
        "minimum": "",
        "exclusiveMinimum": "above ",
        "maximum": "to ",
        "exclusiveMaximum": "to under ",
    }
    bounds = [
        word + number(schema[key]) for key, word in words.items() if key in schema
    ]
    return " ".join(bounds)


def field_rows():
    routes = {"completions": CompletionBody, "chat": ChatBody}
    rows = {}
    for route, body in routes.items():
        properties = body.model_json_schema()["properties"]
        for name, field in body.model_fields.items():
            aliases = (
                field.validation_alias.choices[1:]
                if isinstance(field.validation_alias, AliasChoices)
                else []
            )
            text = description(field) + (
                f" Also {', '.join(f'`{alias}`' for alias in aliases)}."
                if aliases
                else ""
            )
            row = (f"`{name}`", span(properties[name]), default(field), text)
            rows[row] = "both" if row in rows else route
            if name in SamplingParams.model_fields:
                rows[row] = "sampling"
    return [(name, kind, *rest) for (name, *rest), kind in rows.items()]


def fields_page():
    unsupported = [
        (f"`{name}`", ", ".join(f"`{json.dumps(off)}`" for off in offs))
        for name, offs in sorted(UNSUPPORTED.items())
    ]
    return f"""# Request fields

{NOTICE}

Every field of `/v1/completions` and `/v1/chat/completions`. Those marked *sampling* work on both routes
and in [presets](presets.md), and their default is their off value. [The API](api.md#fields) says how fields
are read, and [Sampling](sampling.md) gives the exact rules.

{table(["field", "where", "range", "default", "meaning"], field_rows())}

## Other servers' options

Where they are not a field above, these are accepted at an off value, and otherwise refused by name.

{table(["option", "off"], unsupported)}

These change nothing, and are accepted at any value: {", ".join(f"`{name}`" for name in sorted(IGNORED))}.
"""


def options_page():
    def flag(name, field):
        dashed = name.replace("_", "-")
        return (
            "`MODEL`"
            if name == "model"
            else f"`--{dashed}`" + f", `--no-{dashed}`" * (field.default is True)
        )

    rows = [
        (flag(name, field), default(field), description(field))
        for name, field in Settings.model_fields.items()
    ]
    return f"""# Options of `typica serve`

{NOTICE}

Each is also a variable: `--max-model-len` is `TYPICA_MAX_MODEL_LEN`, and `MODEL` is `TYPICA_MODEL`. An
option wins over its variable, and an empty variable counts as unset. The variable of a repeatable option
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
