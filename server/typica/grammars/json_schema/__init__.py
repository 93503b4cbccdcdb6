"""Rewrites a JSON Schema into one that llguidance can enforce. What fits the result fits the original."""

import json
from collections.abc import Mapping
from typing import Any

from typica.grammars.json_schema.closing import close_objects
from typica.grammars.json_schema.document import Document, Schema, SchemaError
from typica.grammars.json_schema.keywords import rewrite_keywords
from typica.grammars.json_schema.one_of import rewrite_one_of

__all__ = ["SchemaError", "enforceable"]

# A space after a comma or colon is all the whitespace there is. Given more, a model at high
# temperature can fill its whole budget with it.
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


def enforceable(schema: Mapping[str, Any], *, only_declared_keys: bool) -> Schema:
    try:
        document = Document(json.dumps(schema))  # a copy, in which no part is shared
        rewrite_one_of(document)
        for subschema in document.subschemas:
            rewrite_keywords(subschema, document)
        if only_declared_keys:
            close_objects(document)
    except RecursionError:
        raise SchemaError("it is too complex: it nests too deeply") from None
    return document.root | {"x-guidance": _OPTIONS}
