"""Closes objects to keys that their schema does not declare, which JSON Schema would allow.

`additionalProperties` sees only the `properties` beside it. So where several subschemas describe one object,
as under `allOf`, one of them is given the keys of all and closed, and the others stay open.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from typica.grammars.json_schema.document import (
    Conjunction,
    Document,
    Schema,
    list_at,
    listed_values,
    map_at,
    required_keys,
    types_of,
)


class _Keys(NamedTuple):
    """The names and the patterns of an object's keys, as ordered sets whose values are the schema `true`."""

    names: dict[str, bool]
    patterns: dict[str, bool]

    def size(self) -> int:
        return len(self.names) + len(self.patterns)


def close_objects(document: Document) -> None:
    objects = [
        place for place in _places(document) if "object" in types_of(place.conjunction)
    ]
    needs: dict[
        int, _Keys
    ] = {}  # by id, the keys that a subschema must allow for all of its uses
    must_stay_open: set[int] = set()
    to_close = []
    for conjunction, is_root in objects:
        keys = _declared_keys(conjunction)
        document.spend(len(conjunction) * keys.size())
        for schema in conjunction:
            need = needs.setdefault(id(schema), _Keys({}, {}))
            need.names.update(keys.names)
            need.patterns.update(keys.patterns)
        if any(schema.get("additionalProperties") is False for schema in conjunction):
            continue
        is_unknown = any(
            "$ref" in part and document.resolve(part["$ref"]) is None
            for part in conjunction
        )
        if is_unknown or _asks_for_other_keys(conjunction, keys, is_root=is_root):
            must_stay_open.update(map(id, conjunction))
        else:
            to_close.append(conjunction)

    def unfitness(schema: Schema) -> tuple[int, bool]:
        # llguidance refuses keywords beside a recursive `$ref`, so the target is the better place.
        return needs[id(schema)].size(), "properties" not in schema

    for conjunction in to_close:
        if candidates := [
            schema
            for schema in reversed(conjunction)
            if id(schema) not in must_stay_open
        ]:
            chosen = min(candidates, key=unfitness)
            _close(chosen, needs[id(chosen)])


class _Place(NamedTuple):
    conjunction: Conjunction
    is_root: bool


def _places(document: Document) -> Iterator[_Place]:
    """Each combination of subschemas that can describe one value."""
    pending = [
        _Place(conjunction, True)
        for conjunction in document.conjunctions([document.root])
    ]
    seen = set()
    while pending:
        place = pending.pop()
        yield place
        for schemas in _members(place.conjunction):
            document.spend(len(schemas))
            parts = {
                id(schema): schema for schema in schemas if isinstance(schema, dict)
            }
            if parts and frozenset(parts) not in seen:
                seen.add(frozenset(parts))
                pending += [
                    _Place(way, False)
                    for way in document.conjunctions(list(parts.values()))
                ]


def _members(conjunction: Conjunction) -> Iterator[list[Any]]:
    """For each property and item of a value, the subschemas that describe it."""
    keys = _declared_keys(conjunction)
    for name in keys.names:
        yield [
            map_at(part, "properties").get(name, part.get("additionalProperties"))
            for part in conjunction
        ]
    for pattern in keys.patterns:
        yield [map_at(part, "patternProperties").get(pattern) for part in conjunction]
    yield [part.get("additionalProperties") for part in conjunction]
    longest = max((len(_prefix_items(part)) for part in conjunction), default=0)
    for index in range(longest + 1):
        yield [_item_at(part, index) for part in conjunction]


def _prefix_items(schema: Schema) -> list[Any]:
    return list_at(schema, "prefixItems") or list_at(
        schema, "items"
    )  # the second is draft 7's


def _item_at(schema: Schema, index: int) -> Any:
    prefix = _prefix_items(schema)
    if index < len(prefix):
        return prefix[index]
    return schema.get(
        "additionalItems" if isinstance(schema.get("items"), list) else "items"
    )


def _declared_keys(conjunction: Conjunction) -> _Keys:
    names = [name for schema in conjunction for name in map_at(schema, "properties")]
    patterns = [
        pattern
        for schema in conjunction
        for pattern in map_at(schema, "patternProperties")
    ]
    return _Keys(
        dict.fromkeys(names + required_keys(conjunction), True),
        dict.fromkeys(patterns, True),
    )


def _asks_for_other_keys(
    conjunction: Conjunction, keys: _Keys, *, is_root: bool
) -> bool:
    if listed_values(conjunction) is not None:
        return True
    for schema in conjunction:
        least = schema.get("minProperties")
        if isinstance(least, int) and least > len(keys.names) and not keys.patterns:
            return True
        if "additionalProperties" in schema:
            return True
    # Within the arguments, an object that lists no properties is how a dictionary is declared.
    is_described = any(
        "properties" in schema or "patternProperties" in schema
        for schema in conjunction
    )
    return not is_described and not is_root


def _close(schema: Schema, keys: _Keys) -> None:
    for keyword, wanted in (
        ("properties", keys.names),
        ("patternProperties", keys.patterns),
    ):
        if wanted and isinstance(declared := schema.setdefault(keyword, {}), dict):
            for key in wanted:
                declared.setdefault(key, True)
    schema["additionalProperties"] = False
