"""Finds the subschemas of a JSON Schema, and which of them apply to a value together.

A keyword whose value has the wrong type is passed over here, and llguidance refuses it.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Conjunction = tuple[Schema, ...]
"""Subschemas that one value must all fit.

Their `$ref` and `allOf` are already followed, and one option of each `anyOf` and
`oneOf` is chosen. So a schema stands for a list of conjunctions: its *ways* to be fit.
"""

# The work allowed grows with the size of a schema, so that a request with many small
# schemas is no slower than a request with a large one.
_BASE_WORK = 10_000
_WORK_PER_BYTE = 30
_MAX_WORK = 2_000_000

# These keywords hold one subschema, a list of subschemas, or a map of subschemas.
_SCHEMA_KEYWORDS = ("items", "additionalItems", "additionalProperties")
_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_MAP_KEYWORDS = ("properties", "patternProperties")

_REWRITTEN_KEYWORDS = frozenset(["oneOf", "additionalProperties", "propertyNames"])
_TYPES = frozenset(["null", "boolean", "number", "string", "array", "object"])


class SchemaError(Exception):
    """The schema cannot be enforced. The message names the keyword."""


class Document:
    """A whole schema and each subschema that it uses. Rewrites change them in place."""

    def __init__(self, source: str) -> None:
        self.root: Schema = json.loads(source)
        self._work_left = min(_MAX_WORK, _BASE_WORK + _WORK_PER_BYTE * len(source))
        self.subschemas = self._find_subschemas()
        self._move_targets_to_defs()
        # A keyword that some `$ref` passes through must not be deleted.
        self.pointer_steps = self._find_pointer_steps()

    def resolve(self, reference: Any) -> Any:
        """Returns the target of a JSON pointer, or None if it has none.

        Any other kind of reference gives None too, and is left to llguidance.
        """
        if not isinstance(reference, str):
            return None
        start, *steps = unquote(reference).split("/")
        if start != "#":
            return None
        target: Any = self.root
        for step in steps:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            if not isinstance(target, dict):
                return None
            self.spend(1)
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key)
        return target

    def conjunctions(self, schemas: list[Any]) -> list[Conjunction]:
        """Returns the ways in which a value can fit all of the schemas."""
        ways: list[Conjunction] = [()]
        for schema in schemas:
            ways = self._combine(ways, self._ways_to_fit(schema))
        return ways

    def spend(self, work: int) -> None:
        """Counts work against the limit, and refuses the schema once it is passed."""
        self._work_left -= work
        if self._work_left < 0:
            raise SchemaError(
                "it is too complex: it has too many parts, "
                "or ways through `allOf`, `anyOf` and `oneOf`"
            )

    def _find_subschemas(self) -> list[Schema]:
        subschemas = []
        seen = set()
        pending: list[Any] = [self.root]
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            self.spend(10)
            subschemas.append(schema)
            pending += _children(schema)
            pending.append(self.resolve(schema.get("$ref")))
        return subschemas

    def _find_pointer_steps(self) -> set[str]:
        steps: set[str] = set()
        for schema in self.subschemas:
            reference = schema.get("$ref")
            if isinstance(reference, str):
                steps.update(unquote(reference).split("/"))
        return steps

    def _move_targets_to_defs(self) -> None:
        """Sends each pointer that a rewrite would break to a new entry in `$defs`."""
        definitions = dict(map_at(self.root, "$defs"))
        names = (f"target{number}" for number in count())
        free_names = (name for name in names if name not in definitions)
        new_pointers: dict[int, str] = {}  # The keys are the ids of the targets.
        for schema in self.subschemas:
            target = self.resolve(schema.get("$ref"))
            if target is None:
                continue
            steps = schema["$ref"].split("/")
            if _REWRITTEN_KEYWORDS.isdisjoint(steps):
                continue
            if id(target) not in new_pointers:
                self.spend(len(json.dumps(target)))
                name = next(free_names)
                definitions[name] = target
                new_pointers[id(target)] = f"#/$defs/{name}"
            schema["$ref"] = new_pointers[id(target)]
        if new_pointers:
            self.root["$defs"] = definitions

    def _ways_to_fit(self, schema: Any) -> list[Conjunction]:
        if schema is False:
            return []
        if not isinstance(schema, dict):
            # There is one way, and it asks nothing of the value.
            return [()]
        target = self.resolve(schema.get("$ref"))
        required_ways = self.conjunctions([target, *list_at(schema, "allOf")])
        ways = self._combine([(schema,)], required_ways)
        for keyword in ("anyOf", "oneOf"):
            options = list_at(schema, keyword)
            if not options:
                continue
            option_ways = []
            for option in options:
                option_ways += self._ways_to_fit(option)
            ways = self._combine(ways, option_ways)
        return ways

    def _combine(
        self, firsts: list[Conjunction], seconds: list[Conjunction]
    ) -> list[Conjunction]:
        """Joins each conjunction of the first list to each of the second."""
        ways = []
        for first in firsts:
            for second in seconds:
                self.spend(1 + len(first) + len(second))
                ways.append(first + second)
        return ways


def list_at(schema: Schema, keyword: str) -> list[Any]:
    """Returns the keyword's value if that is a list, and otherwise an empty list."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def map_at(schema: Schema, keyword: str) -> dict[str, Any]:
    """Returns the keyword's value if that is an object, and otherwise an empty one."""
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def add_constraint(schema: Schema, constraint: Schema) -> None:
    """Makes the schema also require the constraint, by way of `allOf`."""
    constraints = list_at(schema, "allOf")
    constraints.append(constraint)
    schema["allOf"] = constraints


def required_keys(conjunction: Conjunction) -> list[str]:
    keys = []
    for schema in conjunction:
        keys += [key for key in list_at(schema, "required") if isinstance(key, str)]
    return keys


def types_of(conjunction: Conjunction) -> frozenset[str]:
    """Returns the types that a value may have. An integer counts as a number."""
    types = _TYPES
    for schema in conjunction:
        if "type" in schema:
            names = list_at(schema, "type") or [schema["type"]]
            types &= {"number" if name == "integer" else str(name) for name in names}
    return types


def listed_values(conjunction: Conjunction) -> list[Any] | None:
    """Returns the values of the first `const` or `enum`, or None if there is none."""
    for schema in conjunction:
        if "const" in schema:
            return [schema["const"]]
        if "enum" in schema:
            return list_at(schema, "enum")
    return None


def _children(schema: Schema) -> Iterator[Any]:
    """Yields whatever stands where the schema can directly hold a subschema."""
    for keyword in _SCHEMA_KEYWORDS:
        yield schema.get(keyword)
    for keyword in _LIST_KEYWORDS:
        yield from list_at(schema, keyword)
    for keyword in _MAP_KEYWORDS:
        yield from map_at(schema, keyword).values()
