"""Words the refusal of a GGUF file, whose own strings may hold anything."""

from typica.errors import TypicaError

_MAX_QUOTED_LENGTH = 80


def quoted(text: str) -> str:
    """Returns a string from a file in a form that is safe to put in one line."""
    return repr(text[:_MAX_QUOTED_LENGTH])


def corrupt(file: str, cause: str) -> TypicaError:
    return TypicaError(f"{file} is corrupt, since {cause}: download it again.")


def cut_off(file: str, cause: str) -> TypicaError:
    return TypicaError(
        f"{file} is cut off or corrupt, since {cause}: download it again."
    )
