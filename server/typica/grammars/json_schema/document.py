"""Finds the parts of a JSON Schema, and which of them apply to one value together.

A keyword of the wrong type is passed over here, and llguidance refuses it.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Conjunction = tuple[Schema, ...]
"""Subschemas that a value must all fit. Their `$ref`, `allOf`, `anyOf` and `oneOf` are already followed."""

_MAX_WORK = 2_000_000
_BASE_WORK = 10_000
_WORK_PER_BYTE = (
    30  # so that a request of many small schemas is no slower than one large one
)
_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties")
_REWRITTEN = frozenset(["oneOf", "additionalProperties", "propertyNames"])
_TYPES = frozenset(["null", "boolean", "number", "string", "array", "object"])


class SchemaError(Exception):
    """The schema cannot be enforced. The message names the keyword."""


class Document:
    """A whole schema, and each subschema that it uses. The rewrites change them in place."""

    def __init__(self, source: str) -> None:
        self.root: Schema = json.loads(source)
        self.subschemas: list[Schema] = []
        self._work_left = min(_MAX_WORK, _BASE_WORK + _WORK_PER_BYTE * len(source))
        seen = set()
        pending: list[Any] = [self.root]
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            self.spend(10)
            self.subschemas.append(schema)
            pending += _held_by(schema)
            pending.append(self.resolve(schema.get("$ref")))
        self._name_moving_targets()
        references = [unquote(str(schema.get("$ref"))) for schema in self.subschemas]
        self.pointer_steps = {
            step for reference in references for step in reference.split("/")
        }

    def resolve(self, reference: Any) -> Any:
        """The target of a JSON pointer, or None. Other kinds of reference are left to llguidance."""
        if not isinstance(reference, str):
            return None
        start, *steps = unquote(reference).split("/")
        target: Any = self.root if start == "#" else None
        for step in steps:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            if not isinstance(target, dict):
                return None
            self.spend(1)
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target

    def conjunctions(self, schemas: list[Any]) -> list[Conjunction]:
        """The ways in which a value can fit all of the schemas."""
        ways: list[Conjunction] = [()]
        for schema in schemas:
            ways = self._combine(ways, self._ways_to_fit(schema))
        return ways

    def spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise SchemaError(
                "it is too complex: it has too many parts, or ways through `allOf`, `anyOf` and `oneOf`"
            )

    def _name_moving_targets(self) -> None:
        """A pointer through a keyword that is to be rewritten would break, so its target joins `$defs`."""
        definitions = dict(map_at(self.root, "$defs"))
        free_names = (
            name for name in map("target{}".format, count()) if name not in definitions
        )
        pointers: dict[int, str] = {}
        for schema in self.subschemas:
            target = self.resolve(schema.get("$ref"))
            if target is None or _REWRITTEN.isdisjoint(schema["$ref"].split("/")):
                continue
            if id(target) not in pointers:
                self.spend(len(json.dumps(target)))
                name = next(free_names)
                definitions[name] = target
                pointers[id(target)] = f"#/$defs/{name}"
            schema["$ref"] = pointers[id(target)]
        if pointers:
            self.root["$defs"] = definitions

    def _ways_to_fit(self, schema: Any) -> list[Conjunction]:
        if not isinstance(schema, dict):
            return [] if schema is False else [()]
        target = self.resolve(schema.get("$ref"))
        ways = self._combine(
            [(schema,)], self.conjunctions([target, *list_at(schema, "allOf")])
        )
        for keyword in ("anyOf", "oneOf"):
            if options := list_at(schema, keyword):
                ways = self._combine(
                    ways,
                    [way for option in options for way in self._ways_to_fit(option)],
                )
        return ways

    def _combine(
        self, firsts: list[Conjunction], seconds: list[Conjunction]
    ) -> list[Conjunction]:
        ways = []
        for first in firsts:
            for second in seconds:
                self.spend(1 + len(first) + len(second))
                ways.append(first + second)
        return ways


def list_at(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def map_at(schema: Schema, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def add_constraint(schema: Schema, constraint: Schema) -> None:
    constraints = list_at(schema, "allOf")
    constraints.append(constraint)
    schema["allOf"] = constraints


def required_keys(conjunction: Conjunction) -> list[str]:
    return [
        key
        for schema in conjunction
        for key in list_at(schema, "required")
        if isinstance(key, str)
    ]


def types_of(conjunction: Conjunction) -> frozenset[str]:
    """The types that a value may have. An integer counts as a number."""
    types = _TYPES
    for schema in conjunction:
        if "type" in schema:
            names = list_at(schema, "type") or [schema["type"]]
            types &= {"number" if name == "integer" else str(name) for name in names}
    return types


def listed_values(conjunction: Conjunction) -> list[Any] | None:
    """The values that a `const` or an `enum` leaves, if there is one."""
    for schema in conjunction:
        if "const" in schema:
            return [schema["const"]]
        if "enum" in schema:
            return list_at(schema, "enum")
    return None


def _held_by(schema: Schema) -> Iterator[Any]:
    for keyword in _ONE_SCHEMA:
        yield schema.get(keyword)
    for keyword in _SCHEMA_LISTS:
        yield from list_at(schema, keyword)
    for keyword in _SCHEMA_MAPS:
        yield from map_at(schema, keyword).values()
