"""Closes objects to keys that their schema does not declare.

JSON Schema allows such keys unless `additionalProperties` is false, and that keyword
sees only the `properties` beside it. So where several subschemas describe one object,
as under `allOf`, one of them is given the keys of all and closed. The others stay open.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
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


@dataclass
class _Keys:
    """The names and the patterns of an object's keys, in the order of declaration."""

    # These dictionaries serve as ordered sets.
    names: dict[str, None] = field(default_factory=dict)
    patterns: dict[str, None] = field(default_factory=dict)

    def size(self) -> int:
        return len(self.names) + len(self.patterns)

    def update(self, other: "_Keys") -> None:
        self.names.update(other.names)
        self.patterns.update(other.patterns)


class _Place(NamedTuple):
    """A combination of subschemas that can describe one value of a reply."""

    conjunction: Conjunction
    is_root: bool


def close_objects(document: Document) -> None:
    """Forbids undeclared keys in each object whose schema does not ask for them."""
    objects = [
        place for place in _places(document) if "object" in types_of(place.conjunction)
    ]
    # A subschema may describe several objects, and must allow the keys of them all.
    # Subschemas are not hashable, so they are known here by their ids.
    needed_keys: dict[int, _Keys] = defaultdict(_Keys)
    must_stay_open: set[int] = set()
    to_close = []
    for conjunction, is_root in objects:
        keys = _declared_keys(conjunction)
        document.spend(len(conjunction) * keys.size())
        for schema in conjunction:
            needed_keys[id(schema)].update(keys)
        if any(schema.get("additionalProperties") is False for schema in conjunction):
            continue
        is_partly_unknown = _has_unresolved_reference(conjunction, document)
        if is_partly_unknown or _wants_other_keys(conjunction, keys, is_root=is_root):
            must_stay_open.update(id(schema) for schema in conjunction)
        else:
            to_close.append(conjunction)

    for conjunction in to_close:
        closable = [part for part in conjunction if id(part) not in must_stay_open]
        if closable:
            chosen = _best_to_close(closable, needed_keys)
            _close(chosen, needed_keys[id(chosen)])


def _best_to_close(schemas: list[Schema], needed_keys: dict[int, _Keys]) -> Schema:
    """Picks the subschema that lets in the fewest keys once it is closed.

    A tie goes to one that has `properties`, and then to the last. That favours the
    target of a `$ref`, since llguidance refuses keywords beside a recursive one.
    """

    def cost(schema: Schema) -> tuple[int, bool]:
        lacks_properties = "properties" not in schema
        return needed_keys[id(schema)].size(), lacks_properties

    return min(reversed(schemas), key=cost)


def _places(document: Document) -> Iterator[_Place]:
    """Yields the places of the root value, and of every value that it can contain."""
    root_ways = document.conjunctions([document.root])
    pending = [_Place(way, is_root=True) for way in root_ways]
    seen = set()
    while pending:
        place = pending.pop()
        yield place
        for schemas in _member_schemas(place.conjunction):
            document.spend(len(schemas))
            by_id = {id(part): part for part in schemas if isinstance(part, dict)}
            ids = frozenset(by_id)
            if not ids or ids in seen:
                continue
            seen.add(ids)
            ways = document.conjunctions(list(by_id.values()))
            pending += [_Place(way, is_root=False) for way in ways]


def _member_schemas(conjunction: Conjunction) -> Iterator[list[Any]]:
    """Yields the subschemas that describe each property and each item of a value."""
    keys = _declared_keys(conjunction)
    for name in keys.names:
        yield [_property_schema(part, name) for part in conjunction]
    for pattern in keys.patterns:
        yield [map_at(part, "patternProperties").get(pattern) for part in conjunction]
    yield [part.get("additionalProperties") for part in conjunction]
    longest_prefix = max((len(_prefix_items(part)) for part in conjunction), default=0)
    # The last index stands for all of the items after the prefix.
    for index in range(longest_prefix + 1):
        yield [_item_schema(part, index) for part in conjunction]


def _property_schema(schema: Schema, name: str) -> Any:
    properties = map_at(schema, "properties")
    return properties.get(name, schema.get("additionalProperties"))


def _prefix_items(schema: Schema) -> list[Any]:
    # Draft 7 gives these as a list under `items`.
    return list_at(schema, "prefixItems") or list_at(schema, "items")


def _item_schema(schema: Schema, index: int) -> Any:
    prefix = _prefix_items(schema)
    if index < len(prefix):
        return prefix[index]
    if isinstance(schema.get("items"), list):
        return schema.get("additionalItems")
    return schema.get("items")


def _declared_keys(conjunction: Conjunction) -> _Keys:
    names: list[str] = []
    patterns: list[str] = []
    for schema in conjunction:
        names.extend(map_at(schema, "properties"))
        patterns.extend(map_at(schema, "patternProperties"))
    names.extend(required_keys(conjunction))
    return _Keys(dict.fromkeys(names), dict.fromkeys(patterns))


def _has_unresolved_reference(conjunction: Conjunction, document: Document) -> bool:
    return any(
        "$ref" in schema and document.resolve(schema["$ref"]) is None
        for schema in conjunction
    )


def _wants_other_keys(conjunction: Conjunction, keys: _Keys, *, is_root: bool) -> bool:
    """Says whether an object is meant to have keys beyond the declared `keys`."""
    if listed_values(conjunction) is not None:
        return True
    for schema in conjunction:
        minimum = schema.get("minProperties")
        has_too_few_names = isinstance(minimum, int) and minimum > len(keys.names)
        if has_too_few_names and not keys.patterns:
            return True
        if "additionalProperties" in schema:
            return True
    # Inside a tool's arguments, an object that lists no properties is a dictionary.
    lists_properties = any(
        "properties" in schema or "patternProperties" in schema
        for schema in conjunction
    )
    return not lists_properties and not is_root


def _close(schema: Schema, keys: _Keys) -> None:
    _declare(schema, "properties", keys.names)
    _declare(schema, "patternProperties", keys.patterns)
    schema["additionalProperties"] = False


def _declare(schema: Schema, keyword: str, keys: dict[str, None]) -> None:
    """Adds the keys that are missing under the keyword. They may take any value."""
    if not keys:
        return
    declared = schema.setdefault(keyword, {})
    if isinstance(declared, dict):
        for key in keys:
            declared.setdefault(key, True)
