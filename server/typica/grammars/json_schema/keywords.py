"""Restates the keywords of one subschema that llguidance lacks, or refuses them by name."""

from typica.grammars.json_schema.document import (
    Conjunction,
    Document,
    Schema,
    SchemaError,
    listed_values,
    map_at,
)
from typica.grammars.json_schema.numbers import rewrite_numbers
from typica.grammars.json_schema.strings import rewrite_string

_UNSUPPORTED = (
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "not",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
)
_STRING_LIMITS = ("pattern", "format", "minLength", "maxLength")
_ANNOTATIONS = (
    "discriminator",
    "deprecated",
    "example",
    "externalDocs",
    "nullable",
    "xml",
)


def rewrite_keywords(schema: Schema, document: Document) -> None:
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    if schema.get("not") in ({}, True):  # how zod writes `never`
        del schema["not"]
        schema["allOf"] = [False]
    _refuse_unsupported(schema)
    # llguidance ignores these, but refuses them beside a recursive `$ref`.
    for keyword in schema.keys() - document.pointer_steps:
        if keyword in _ANNOTATIONS or keyword.startswith("x-"):
            del schema[keyword]
    rewrite_numbers(schema)
    rewrite_string(schema)
    if "propertyNames" in schema:
        _rewrite_property_names(
            schema, document.conjunctions([schema.pop("propertyNames")])
        )


def _refuse_unsupported(schema: Schema) -> None:
    for keyword in _UNSUPPORTED:
        if keyword in schema:
            raise SchemaError(f"`{keyword}` is not supported")


def _rewrite_property_names(schema: Schema, ways: list[Conjunction]) -> None:
    """A list of names becomes `properties`, and any other limit `patternProperties`."""
    names: list[str] = []
    patterns = []
    for way in ways:
        for part in way:
            _refuse_unsupported(part)
        limits = [
            (keyword, part[keyword])
            for part in way
            for keyword in _STRING_LIMITS
            if keyword in part
        ]
        lists = [
            values for part in way if (values := listed_values((part,))) is not None
        ]
        if len(dict(limits)) < len(limits) or len(lists) > 1 or (lists and limits):
            raise SchemaError("`propertyNames` combines several limits")
        if lists:
            names += [name for name in lists[0] if isinstance(name, str)]
        else:
            patterns.append(_as_pattern(dict(limits)))

    values = schema.get("additionalProperties", True)
    if "" in patterns:  # any name will do
        if "properties" not in schema and "patternProperties" not in schema:
            schema["additionalProperties"] = values
        return
    if "patternProperties" in schema or (patterns and map_at(schema, "properties")):
        raise SchemaError(
            "`propertyNames` limits the names beside `properties` or `patternProperties`"
        )
    declared = map_at(schema, "properties")
    allowed = set(names)
    schema["properties"] = {
        name: declared[name] for name in declared if name in allowed
    }
    schema["properties"] |= {name: declared.get(name, values) for name in names}
    if patterns:
        schema["patternProperties"] = {
            "|".join(f"(?:{pattern})" for pattern in patterns): values
        }
    schema["additionalProperties"] = False


def _as_pattern(limits: Schema) -> str:
    rewrite_string(limits)
    if limits.keys() <= {"pattern"}:
        return str(limits.get("pattern", ""))
    if limits.keys() <= {"minLength", "maxLength"}:
        return (
            rf"^[\s\S]{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"
        )
    raise SchemaError("`propertyNames` has limits that make no single pattern")
