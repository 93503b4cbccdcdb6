"""Rewrites a JSON Schema into one that llguidance can enforce.

The result may be stricter than the original, but whatever fits it fits the original.
"""

import json
from collections.abc import Mapping
from typing import Any

from typica.grammars.json_schema.closing import close_objects
from typica.grammars.json_schema.document import Document, Schema, SchemaError
from typica.grammars.json_schema.keywords import rewrite_keywords
from typica.grammars.json_schema.one_of import rewrite_one_of

__all__ = ["SchemaError", "enforceable"]

# The only whitespace allowed is a space after a comma or a colon. Given more, a model
# at a high temperature can spend all of its tokens on whitespace.
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


def enforceable(schema: Mapping[str, Any], *, only_declared_keys: bool) -> Schema:
    """Returns a rewritten copy of the schema, or raises a `SchemaError`.

    With `only_declared_keys`, an object may have no keys but those that its schema
    declares, unless the schema asks for others.
    """
    try:
        # Going through JSON makes a copy in which no two parts are the same object.
        document = Document(json.dumps(schema))
        rewrite_one_of(document)
        for subschema in document.subschemas:
            rewrite_keywords(subschema, document)
        if only_declared_keys:
            close_objects(document)
    except RecursionError:
        raise SchemaError("it is too complex: it nests too deeply") from None
    return document.root | {"x-guidance": _OPTIONS}
