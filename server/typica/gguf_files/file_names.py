"""What the name of a GGUF file tells: its place among parts, and its quantization."""

import re
from collections.abc import Iterable

from typica.errors import TypicaError

SUFFIX = ".gguf"

_PART = re.compile(r"-(?P<number>\d{5})-of-\d{5}\.gguf$")
# Repos keep vision projectors beside their models, with this in the name.
_PROJECTOR = re.compile("mmproj", re.IGNORECASE)


def part_name(name: str, number: int, count: int) -> str | None:
    """Names another part, counted from 1. It is None if `name` is not a part's."""
    if not _PART.search(name):
        return None
    return _PART.sub(f"-{number:05}-of-{count:05}{SUFFIX}", name)


def models_among(paths: Iterable[str]) -> list[str]:
    """Returns one path for each GGUF model: its only file, or its lowest part."""
    models: dict[str, str] = {}
    for path in sorted(paths):
        if path.endswith(SUFFIX) and not _PROJECTOR.search(path):
            models.setdefault(_stem(path), path)
    return list(models.values())


def matching(models: list[str], choice: str) -> list[str]:
    """Returns the models whose path has `choice` as a word, in either case."""
    if not choice:
        return models
    if choice in models:
        return [choice]
    # An underscore may start the word but not end it, so Q4_K is not Q4_K_M.
    word = re.compile(rf"(^|[-./_]){re.escape(choice)}($|[-./])", re.IGNORECASE)
    return [path for path in models if word.search(path)]


def choose(source: str, models: list[str], choice: str) -> str:
    """Returns the one model of a repo or a folder that fits, or lists the choices."""
    if not models:
        raise TypicaError(f"{source} has no GGUF model: leave out :{choice}.")
    matches = matching(models, choice)
    if len(matches) == 1:
        return matches[0]
    problem = "several GGUF files" if matches else "no GGUF file"
    if choice:
        problem += f" for {choice}"
    choices = [_choice_for(path, models) for path in matches or models]
    raise TypicaError(
        f"{source} has {problem}: choose one as in {source}:{choices[0]}, from "
        f"{', '.join(choices)}."
    )


def _stem(path: str) -> str:
    return _PART.sub("", path).removesuffix(SUFFIX)


def _choice_for(path: str, models: list[str]) -> str:
    """Returns the last word of a name if that picks the model, and else its path."""
    last_word = re.split(r"[-./]", _stem(path))[-1]
    return last_word if matching(models, last_word) == [path] else path
