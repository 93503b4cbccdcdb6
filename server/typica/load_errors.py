"""Turns the many ways in which a checkpoint fails to load into one line that says what to do."""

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


def has_file(model: str, name: str) -> bool:
    """Whether a folder or a model on the hub has the file, which is downloaded if so."""
    path = cached_file(
        model,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return path is not None


@contextmanager
def explained_failures(model: str) -> Iterator[None]:
    try:
        with explained_lack_of_memory(model):
            yield
    except TypicaError:
        raise
    except (
        Exception
    ) as error:  # transformers, tokenizers and safetensors share no base class
        raise TypicaError(_explain(model, error)) from error


@contextmanager
def explained_lack_of_memory(model: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not isinstance(error, MemoryError) and not re.search(
            "out of memory|allocate memory", str(error)
        ):
            raise
        raise TypicaError(
            f"There is too little memory for {model}: free some, or choose a smaller model, --dtype "
            "or --max-step-tokens."
        ) from error


def _explain(model: str, error: BaseException) -> str:
    causes, text = [error], str(error)
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)

    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{model} is gated: ask for access at https://huggingface.co/{model}, and set HF_TOKEN."
    if any(
        isinstance(cause, RepositoryNotFoundError | HFValidationError)
        for cause in causes
    ):
        return f"{model} is no folder or public model: check the name, or set HF_TOKEN if it is private."
    if "trust_remote_code" in text or "custom code" in text:
        return f"{model} needs code of its own, which Typica never runs: choose a model from docs/models.md."
    if (
        "does not recognize this architecture" in text
        or "Unrecognized configuration class" in text
    ):
        return f"The architecture of {model} is not supported: choose one from docs/models.md."
    is_folder = Path(model).is_dir()
    advice = (
        "that the folder holds a whole checkpoint"
        if is_folder
        else "the name, HF_TOKEN and the network"
    )
    reason = text.strip().partition("\n")[0] or type(error).__name__
    return f"Cannot load {model}: check {advice}. ({reason})"
