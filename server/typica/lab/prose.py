"""Reads prose into one layout, so that its scores do not depend on line wrapping."""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from rich.cells import cell_len

from typica.errors import TypicaError
from typica.files import read_text

# Wrapped prose has a margin of this many columns. Verse is narrower, and text with a
# whole paragraph on each line is wider.
_USUAL_MARGINS = range(50, 121)
# A line is full at this share of the margin, as a long word can end it this early.
_FULL_LINE_SHARE = 0.6


class _Markup(NamedTuple):
    """A format whose markup would be scored as if it were the author's words."""

    name: str
    suffixes: tuple[str, ...]
    openings: tuple[str, ...]


_MARKUPS = (
    _Markup(
        "HTML",
        suffixes=(".html", ".htm", ".xhtml", ".mht", ".mhtml"),
        openings=("<!doctype html", "<html"),
    ),
    _Markup("XML", suffixes=(".xml", ".fodt", ".fb2"), openings=("<?xml",)),
    _Markup("LaTeX", suffixes=(".tex",), openings=("\\documentclass",)),
)


class Prose(NamedTuple):
    """A text that is ready to be scored, and how many of its lines were unwrapped."""

    text: str
    joined_lines: int


def read_prose(path: Path, verbatim: bool = False) -> Prose:
    """Reads a file of plain text, and reflows it unless it is wanted `verbatim`."""
    text = read_text(path)
    if not text.strip():
        raise TypicaError(f"{path} holds no text.")
    # UTF-16 can be valid UTF-8, with a NUL beside each letter.
    if "\0" in text:
        raise TypicaError(
            f"{path} is not UTF-8 prose: it holds NUL, as UTF-16 does. "
            "Save it as UTF-8."
        )
    if verbatim:
        return Prose(text, joined_lines=0)
    markup = _markup_of(path, text)
    if markup:
        raise TypicaError(
            f"{path} is {markup}: export its text as a plain text file, "
            "or pass --verbatim to score the markup too."
        )
    return reflow(text)


def _markup_of(path: Path, text: str) -> str | None:
    """Returns the name of the file's markup language, or None for plain text."""
    suffix = path.suffix.lower()
    start = text.lstrip().lower()
    for markup in _MARKUPS:
        if suffix in markup.suffixes or start.startswith(markup.openings):
            return markup.name
    return None


def reflow(text: str) -> Prose:
    """Puts each paragraph on one line, with single spaces and a blank line after it."""
    normalized = unicodedata.normalize("NFC", text).expandtabs()
    lines = [line.rstrip() for line in normalized.splitlines()]
    written_lines = [line for line in lines if line]
    margin = _margin(written_lines)
    usual_indent = mode(_indent(line) for line in written_lines)
    is_wrapped = margin in _USUAL_MARGINS

    pieces = []
    joined_lines = 0
    for line, following in pairwise([*lines, ""]):
        if not line:
            continue
        pieces.append(" ".join(line.split()))
        is_full = cell_len(line) >= _FULL_LINE_SHARE * margin
        if is_wrapped and is_full and _continues_paragraph(following, usual_indent):
            # Scripts with wide characters put no space between words.
            ends_wide = cell_len(line[-1]) == 2
            pieces.append("" if ends_wide else " ")
            joined_lines += 1
        else:
            pieces.append("\n\n")
    return Prose("".join(pieces).rstrip(), joined_lines)


def _margin(lines: Sequence[str]) -> int:
    """Returns the 95th percentile of the widths, since the odd line may stick out."""
    widths = sorted(cell_len(line) for line in lines)
    return widths[len(widths) * 95 // 100]


def _continues_paragraph(line: str, usual_indent: int) -> bool:
    words = line.strip()
    if not words:
        return False
    return _indent(line) == usual_indent or words[0].islower()


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
