"""Keeps torch out of a process that only handles text."""

import logging
import sys


def keep_torch_out() -> None:
    """Blocks the import of torch. Call this before transformers is imported.

    transformers imports torch wherever it can, which takes 250 MB and a second.
    """
    # An entry of None is Python's own way to block an import.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    logging.getLogger("transformers").addFilter(_is_not_about_missing_torch)


def _is_not_about_missing_torch(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in record.getMessage()
