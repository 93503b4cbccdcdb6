"""Turns each failure to load a checkpoint into one line that says what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
)
from transformers.utils.hub import cached_file

from typica.errors import TypicaError

# torch and transformers report these in a plain RuntimeError or ValueError, so only
# the words tell them apart. They choose the advice, and the load fails either way.
_OUT_OF_MEMORY = re.compile("out of memory|allocate memory")
_NEEDS_OWN_CODE = re.compile("trust_remote_code|custom code")
_UNKNOWN_ARCHITECTURE = re.compile(
    "does not recognize this architecture|Unrecognized configuration class"
)


def find_file(model: str, name: str) -> str | None:
    """Returns the path of a model's file, if it has one. It may download the file."""
    return cached_file(
        model,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


@contextmanager
def explained_failures(model: str) -> Iterator[None]:
    """Turns any error into a `TypicaError`."""
    try:
        with explained_lack_of_memory(model):
            yield
    except TypicaError:
        raise
    except Exception as error:  # the libraries share no base class
        raise TypicaError(_explain(model, error)) from error


@contextmanager
def explained_lack_of_memory(model: str) -> Iterator[None]:
    """Turns a failed allocation into a `TypicaError`."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise TypicaError(
            f"There is too little memory for {model}: free some, or choose a smaller "
            "model, --dtype or --max-step-tokens."
        ) from error


def _explain(model: str, error: BaseException) -> str:
    text = str(error)
    if _was_caused_by(error, GatedRepoError):
        repo, _, _ = model.partition(":")
        return (
            f"{repo} is gated: ask for access at https://huggingface.co/{repo}, and "
            "set HF_TOKEN."
        )
    if _was_caused_by(error, RepositoryNotFoundError, HFValidationError):
        return (
            f"{model} is no folder or public model: check the name, or set HF_TOKEN if "
            "it is private."
        )
    if _NEEDS_OWN_CODE.search(text):
        return (
            f"{model} needs code of its own, which Typica never runs: choose a model "
            "from docs/models.md."
        )
    if _UNKNOWN_ARCHITECTURE.search(text):
        return (
            f"The architecture of {model} is not supported: choose one from "
            "docs/models.md."
        )
    if Path(model).is_dir():
        suspects = "that the folder holds a whole checkpoint"
    elif Path(model).is_file():
        suspects = "that the file is not corrupt"
    else:
        suspects = "the name, HF_TOKEN and the network"
    reason = text.strip().partition("\n")[0] or type(error).__name__
    return f"Cannot load {model}: check {suspects}. ({reason})"


def _was_caused_by(error: BaseException | None, *kinds: type[BaseException]) -> bool:
    while error is not None:
        if isinstance(error, kinds):
            return True
        error = error.__cause__ or error.__context__
    return False
