"""Turns each `oneOf` into an `anyOf`, after proving that no value fits two options.

Some options are disjoint only if a certain property is present. Such a property is
called a *discriminator*, and it is made required. pydantic does not require one that
has a default.
"""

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

# A difference between two options is sought in objects nested at most this deep.
_MAX_DEPTH = 4
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    str: "string",
    list: "array",
    dict: "object",
}


class _Discriminator(NamedTuple):
    """A property that tells options apart, and the subschema that declares it."""

    schema: Schema
    key: str


class _Option:
    """One way to fit an option, with the facts that can tell it from another."""

    def __init__(self, conjunction: Conjunction) -> None:
        self.conjunction = conjunction
        # This dictionary serves as an ordered set.
        self.required = dict.fromkeys(required_keys(conjunction))
        self.types = types_of(conjunction)
        self.values: set[Hashable] | None = None
        values = listed_values(conjunction)
        if values is not None:
            self.values = {_fingerprint(value) for value in values}
            self.types &= {_type_name(value) for value in values}
        self.declaring_schemas: dict[str, Schema] = {}
        for schema in conjunction:
            for key in map_at(schema, "properties"):
                self.declaring_schemas[key] = schema
        # The ways to fit each property are cached here as they are needed.
        self.property_options: dict[str, list[_Option]] = {}


def rewrite_one_of(document: Document) -> None:
    """Replaces each `oneOf`, or raises a `SchemaError` if its options may overlap."""
    prover = _DisjointnessProver(document)
    discriminators = []
    for schema in document.subschemas:
        discriminators += prover.discriminators_of(schema)
    # Nothing has changed until now, so every proof is about the schema as written.
    for schema, key in discriminators:
        required = list_at(schema, "required")
        if key not in required:
            schema["required"] = [*required, key]
    for schema in document.subschemas:
        if "oneOf" not in schema:
            continue
        options = schema.pop("oneOf")
        if "anyOf" in schema:
            add_constraint(schema, {"anyOf": options})
        else:
            schema["anyOf"] = options


class _DisjointnessProver:
    """Proves options disjoint by their types, constants and required properties."""

    def __init__(self, document: Document) -> None:
        self._document = document

    def discriminators_of(self, schema: Schema) -> list[_Discriminator]:
        """Returns the properties that must be required to make `oneOf` disjoint."""
        if len(list_at(schema, "oneOf")) < 2:
            return []
        # The keywords beside the `oneOf` apply to each of its options.
        siblings = dict(schema)
        del siblings["oneOf"]
        options = [self._options([siblings, option]) for option in schema["oneOf"]]
        if _are_distinct_constants(options):
            return []
        discriminators = []
        for first_ways, second_ways in combinations(options, 2):
            for first, second in product(first_ways, second_ways):
                if self._are_disjoint(first, second, depth=0):
                    continue
                key = self._discriminating_key(first, second, schema)
                for option in (first, second):
                    declaring = option.declaring_schemas[key]
                    if declaring is siblings:
                        # That is only a copy, and the original is the one to change.
                        declaring = schema
                    discriminators.append(_Discriminator(declaring, key))
        return discriminators

    def _discriminating_key(
        self, first: _Option, second: _Option, schema: Schema
    ) -> str:
        """Returns a key that both options declare, and whose values differ."""
        if first.types & second.types == {"object"}:
            shared_keys = [
                key
                for key in first.declaring_schemas
                if key in second.declaring_schemas
            ]
            # The key that the schema names as its discriminator is tried first.
            named_key = map_at(schema, "discriminator").get("propertyName")
            if named_key in shared_keys:
                shared_keys.remove(named_key)
                shared_keys.insert(0, named_key)
            for key in shared_keys:
                if self._differ_at(key, first, second, depth=0):
                    return key
        raise SchemaError(
            "`oneOf` has options that one value may both fit. "
            "Give each a `const` property, or use `anyOf`"
        )

    def _are_disjoint(self, first: _Option, second: _Option, depth: int) -> bool:
        """Says whether it can be proved that no value fits both options."""
        self._document.spend(1)
        if first.values is not None and second.values is not None:
            return first.values.isdisjoint(second.values)
        shared_types = first.types & second.types
        if shared_types == {"object"} and depth < _MAX_DEPTH:
            required = first.required | second.required
            return any(self._differ_at(key, first, second, depth) for key in required)
        return not shared_types

    def _differ_at(self, key: str, first: _Option, second: _Option, depth: int) -> bool:
        """Says whether it can be proved that no value of a property fits both."""
        first_ways = self._property_options(first, key)
        second_ways = self._property_options(second, key)
        pairs = product(first_ways, second_ways)
        return all(self._are_disjoint(one, other, depth + 1) for one, other in pairs)

    def _property_options(self, option: _Option, key: str) -> list[_Option]:
        if key not in option.property_options:
            schemas = [_property_schema(part, key) for part in option.conjunction]
            option.property_options[key] = self._options(schemas)
        return option.property_options[key]

    def _options(self, schemas: list[Any]) -> list[_Option]:
        """Returns an `_Option` for each way to fit all of the schemas."""
        conjunctions = self._document.conjunctions(schemas)
        for conjunction in conjunctions:
            self._document.spend(sum(_size(part) for part in conjunction))
        return [_Option(conjunction) for conjunction in conjunctions]


def _are_distinct_constants(options: list[list[_Option]]) -> bool:
    """Says whether every option is a list of constants that no other option has.

    An enum with titles may have thousands of options, too many to compare in pairs.
    """
    values: list[Hashable] = []
    for ways in options:
        for way in ways:
            if way.values is None:
                return False
            values += way.values
    return len(values) == len(set(values))


def _property_schema(schema: Schema, key: str) -> Any:
    if key in map_at(schema, "properties"):
        return schema["properties"][key]
    if "patternProperties" in schema:
        # The key may match one of the patterns, so nothing is known about its value.
        return True
    return schema.get("additionalProperties", True)


def _size(schema: Schema) -> int:
    """Returns the work that it takes to read a subschema into an `_Option`."""
    properties = map_at(schema, "properties")
    required = list_at(schema, "required")
    constants = list_at(schema, "enum")
    return len(properties) + len(required) + len(constants)


def _type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def _fingerprint(value: Any) -> Hashable:
    """Returns a key that compares as JSON values do, so that 1 differs from true."""
    if isinstance(value, list):
        return "array", tuple(map(_fingerprint, value))
    if isinstance(value, dict):
        members = frozenset((key, _fingerprint(item)) for key, item in value.items())
        return "object", members
    return _type_name(value), value
