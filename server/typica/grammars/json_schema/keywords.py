"""Restates the keywords that llguidance lacks, or refuses them by name."""

from typing import NamedTuple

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


class _AllowedNames(NamedTuple):
    """The keys that a `propertyNames` allows. The empty pattern allows any key."""

    names: list[str]
    patterns: list[str]


def rewrite_keywords(schema: Schema, document: Document) -> None:
    """Rewrites the keywords of one subschema in place."""
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    if schema.get("not") in ({}, True):  # This is how zod writes `never`.
        del schema["not"]
        schema["allOf"] = [False]
    _refuse_unsupported(schema)
    _drop_annotations(schema, document)
    rewrite_numbers(schema)
    rewrite_string(schema)
    if "propertyNames" in schema:
        ways = document.conjunctions([schema.pop("propertyNames")])
        _restrict_keys(schema, _allowed_names(ways))


def _refuse_unsupported(schema: Schema) -> None:
    for keyword in _UNSUPPORTED:
        if keyword in schema:
            raise SchemaError(f"`{keyword}` is not supported")


def _drop_annotations(schema: Schema, document: Document) -> None:
    # llguidance ignores annotations, but refuses them beside a recursive `$ref`.
    for keyword in schema.keys() - document.pointer_steps:
        if keyword in _ANNOTATIONS or keyword.startswith("x-"):
            del schema[keyword]


def _allowed_names(ways: list[Conjunction]) -> _AllowedNames:
    """Turns each way to fit a `propertyNames` into a list of names or a pattern."""
    allowed = _AllowedNames(names=[], patterns=[])
    for way in ways:
        limits = []
        name_lists = []
        for part in way:
            _refuse_unsupported(part)
            limits += [(key, part[key]) for key in _STRING_LIMITS if key in part]
            values = listed_values((part,))
            if values is not None:
                name_lists.append(values)
        merged_limits = dict(limits)
        repeats_a_limit = len(merged_limits) < len(limits)
        if repeats_a_limit or len(name_lists) > 1 or (name_lists and limits):
            raise SchemaError("`propertyNames` combines several limits")
        if name_lists:
            names = [name for name in name_lists[0] if isinstance(name, str)]
            allowed.names.extend(names)
        else:
            allowed.patterns.append(_as_pattern(merged_limits))
    return allowed


def _restrict_keys(schema: Schema, allowed: _AllowedNames) -> None:
    """States the allowed keys as `properties` and `patternProperties`."""
    value_schema = schema.get("additionalProperties", True)
    allows_any_key = "" in allowed.patterns
    if allows_any_key:
        if "properties" not in schema and "patternProperties" not in schema:
            schema["additionalProperties"] = value_schema
        return
    declared = map_at(schema, "properties")
    if "patternProperties" in schema or (allowed.patterns and declared):
        raise SchemaError(
            "`propertyNames` limits the names "
            "beside `properties` or `patternProperties`"
        )
    # The declared properties come first, and keep their order.
    names = set(allowed.names)
    properties = {name: declared[name] for name in declared if name in names}
    for name in allowed.names:
        properties.setdefault(name, value_schema)
    schema["properties"] = properties
    if allowed.patterns:
        any_pattern = "|".join(f"(?:{pattern})" for pattern in allowed.patterns)
        schema["patternProperties"] = {any_pattern: value_schema}
    schema["additionalProperties"] = False


def _as_pattern(limits: Schema) -> str:
    """Returns one pattern for the limits on a string. It is empty if there are none."""
    rewrite_string(limits)
    if limits.keys() <= {"pattern"}:
        return str(limits.get("pattern", ""))
    if limits.keys() <= {"minLength", "maxLength"}:
        shortest = limits.get("minLength", 0)
        longest = limits.get("maxLength", "")
        return rf"^[\s\S]{{{shortest},{longest}}}$"
    raise SchemaError("`propertyNames` has limits that make no single pattern")
