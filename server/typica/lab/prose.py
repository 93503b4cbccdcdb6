"""Reads prose in one layout, so that the model scores the writing and not the way it was saved."""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from rich.cells import cell_len

from typica.errors import TypicaError
from typica.files import read_text

_USUAL_MARGINS = range(
    50, 121
)  # in columns; verse is narrower, and whole paragraphs are wider
_FULL_LINE = 0.6  # of the margin: a long word can send a line's end this far back

# Text formats whose markup would be scored as the author's words: their suffixes, and how they start.
_MARKUP_SUFFIXES = {
    "HTML": (".html", ".htm", ".xhtml", ".mht", ".mhtml"),
    "XML": (".xml", ".fodt", ".fb2"),
    "LaTeX": (".tex",),
}
_MARKUP_OPENINGS = {
    "HTML": ("<!doctype html", "<html"),
    "XML": ("<?xml",),
    "LaTeX": ("\\documentclass",),
}


class Prose(NamedTuple):
    text: str
    joined_lines: int


def read_prose(path: Path, verbatim: bool = False) -> Prose:
    text = read_text(path)
    if not text.strip():
        raise TypicaError(f"{path} holds no text.")
    if "\0" in text:  # UTF-16 can be valid UTF-8, with a NUL beside each letter
        raise TypicaError(
            f"{path} is not UTF-8 prose: it holds NUL, as UTF-16 does. Save it as UTF-8."
        )
    if verbatim:
        return Prose(text, 0)
    if markup := _markup_of(path, text):
        raise TypicaError(
            f"{path} is {markup}: export its text as a plain text file, "
            "or pass --verbatim to score the markup too."
        )
    return reflow(text)


def _markup_of(path: Path, text: str) -> str | None:
    start = text.lstrip().lower()
    for markup, suffixes in _MARKUP_SUFFIXES.items():
        if path.suffix.lower() in suffixes or start.startswith(
            _MARKUP_OPENINGS[markup]
        ):
            return markup
    return None


def reflow(text: str) -> Prose:
    """Each paragraph on one line, with single spaces inside it and one blank line after it."""
    lines = unicodedata.normalize("NFC", text).expandtabs().splitlines()
    written = [line.rstrip() for line in lines if line.strip()]
    margin, usual_indent = _margin(written), mode(map(_indent, written))
    pieces, joined = [], 0
    for line, following in pairwise([*lines, ""]):
        if not line.strip():
            continue
        pieces.append(" ".join(line.split()))
        is_full = (
            margin in _USUAL_MARGINS and cell_len(line.rstrip()) >= _FULL_LINE * margin
        )
        if is_full and _continues_paragraph(following, usual_indent):
            # Scripts with wide characters put no space between words.
            pieces.append("" if cell_len(line.rstrip()[-1]) == 2 else " ")
            joined += 1
        else:
            pieces.append("\n\n")
    return Prose("".join(pieces).rstrip(), joined)


def _margin(lines: Sequence[str]) -> int:
    """The width of the longest lines, but for the odd title or address that sticks out."""
    widths = sorted(map(cell_len, lines))
    return widths[len(widths) * 95 // 100]


def _continues_paragraph(line: str, usual_indent: int) -> bool:
    return bool(line.strip()) and (
        _indent(line) == usual_indent or line.lstrip()[0].islower()
    )


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
