"""Turns each `oneOf` into an `anyOf`, once it is sure that no reply fits two of its options."""

from collections.abc import Hashable
from itertools import combinations, product
from typing import Any, NamedTuple

from typica.grammars.json_schema.document import (
    Conjunction,
    Document,
    Schema,
    SchemaError,
    add_constraint,
    list_at,
    listed_values,
    map_at,
    required_keys,
    types_of,
)

_MAX_DEPTH = 4  # of the objects in which a difference is sought
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    str: "string",
    list: "array",
    dict: "object",
}


class _Tag(NamedTuple):
    """A property that tells options apart once it is required. pydantic requires none that has a default."""

    schema: Schema
    key: str


class _Option:
    """One way to fit an option, and the little about it that can tell it from another."""

    def __init__(self, conjunction: Conjunction) -> None:
        self.conjunction = conjunction
        self.required = dict.fromkeys(required_keys(conjunction))
        self.types = types_of(conjunction)
        self.values = None
        if (values := listed_values(conjunction)) is not None:
            self.values = set(map(_fingerprint, values))
            self.types &= set(map(_type_name, values))
        self.declarers = {
            key: schema
            for schema in conjunction
            for key in map_at(schema, "properties")
        }
        self.properties: dict[str, list[_Option]] = {}  # filled as they are needed


def rewrite_one_of(document: Document) -> None:
    separator = _Separator(document)
    tags = [tag for schema in document.subschemas for tag in separator.tags_of(schema)]
    # Only now, so that every proof is about the schema as it was written.
    for schema, key in tags:
        if key not in list_at(schema, "required"):
            schema["required"] = [*list_at(schema, "required"), key]
    for schema in document.subschemas:
        if "oneOf" in schema and "anyOf" in schema:
            add_constraint(schema, {"anyOf": schema.pop("oneOf")})
        elif "oneOf" in schema:
            schema["anyOf"] = schema.pop("oneOf")


class _Separator:
    def __init__(self, document: Document) -> None:
        self._document = document

    def tags_of(self, schema: Schema) -> list[_Tag]:
        """The properties to require, so that the options of this schema's `oneOf` exclude each other."""
        if len(list_at(schema, "oneOf")) < 2:
            return []
        siblings = {
            keyword: value for keyword, value in schema.items() if keyword != "oneOf"
        }
        options = [self._options([siblings, option]) for option in schema["oneOf"]]
        if _are_distinct_constants(options):
            return []
        tags = []
        for firsts, seconds in combinations(options, 2):
            for first, second in product(firsts, seconds):
                if not self._are_disjoint(first, second, 0):
                    key = self._tag_key(first, second, schema)
                    declarers = [first.declarers[key], second.declarers[key]]
                    tags += [
                        _Tag(schema if part is siblings else part, key)
                        for part in declarers
                    ]
        return tags

    def _tag_key(self, first: _Option, second: _Option, schema: Schema) -> str:
        if first.types & second.types == {"object"}:
            named = map_at(schema, "discriminator").get("propertyName")
            shared = [key for key in first.declarers if key in second.declarers]
            for key in sorted(shared, key=lambda key: key != named):
                if self._differ_at(key, first, second, 0):
                    return key
        raise SchemaError(
            "`oneOf` has options that one value may both fit. Give each a `const` property, or use `anyOf`"
        )

    def _are_disjoint(self, first: _Option, second: _Option, depth: int) -> bool:
        self._document.spend(1)
        if first.values is not None and second.values is not None:
            return first.values.isdisjoint(second.values)
        shared_types = first.types & second.types
        if shared_types == {"object"} and depth < _MAX_DEPTH:
            return any(
                self._differ_at(key, first, second, depth)
                for key in first.required | second.required
            )
        return not shared_types

    def _differ_at(self, key: str, first: _Option, second: _Option, depth: int) -> bool:
        pairs = product(self._property(first, key), self._property(second, key))
        return all(self._are_disjoint(one, other, depth + 1) for one, other in pairs)

    def _property(self, option: _Option, key: str) -> list[_Option]:
        if key not in option.properties:
            option.properties[key] = self._options(
                [_schema_at(part, key) for part in option.conjunction]
            )
        return option.properties[key]

    def _options(self, schemas: list[Any]) -> list[_Option]:
        conjunctions = self._document.conjunctions(schemas)
        self._document.spend(
            sum(_size(part) for conjunction in conjunctions for part in conjunction)
        )
        return list(map(_Option, conjunctions))


def _are_distinct_constants(options: list[list[_Option]]) -> bool:
    """A titled enum may have thousands of options, too many to compare in pairs."""
    values: list[Hashable] = []
    for ways in options:
        for way in ways:
            if way.values is None:
                return False
            values += way.values
    return len(values) == len(set(values))


def _schema_at(schema: Schema, key: str) -> Any:
    if key in map_at(schema, "properties"):
        return schema["properties"][key]
    return (
        True
        if "patternProperties" in schema
        else schema.get("additionalProperties", True)
    )


def _size(schema: Schema) -> int:
    return (
        len(map_at(schema, "properties"))
        + len(list_at(schema, "required"))
        + len(list_at(schema, "enum"))
    )


def _type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def _fingerprint(value: Any) -> Hashable:
    """Equal for values that JSON holds equal. Python would have 1 equal True."""
    if isinstance(value, list):
        return "array", tuple(map(_fingerprint, value))
    if isinstance(value, dict):
        return "object", frozenset(
            (key, _fingerprint(item)) for key, item in value.items()
        )
    return _type_name(value), value
