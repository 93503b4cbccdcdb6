"""Reads and writes the files that users name on the command line."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from typica.errors import TypicaError

# Some of these are valid UTF-8, and their markup would pass for the text.
_SIGNATURES = {
    b"{\\rtf": "an RTF document",
    b"%PDF-": "a PDF document",
    b"\xd0\xcf\x11\xe0": "a Word document (.doc) or another Office file",
    b"PK\x03\x04": "a ZIP archive, as .docx, .odt and .epub files are",
    b"\x1f\x8b": "a gzip archive",
}
_ZIPPED_DOCUMENTS = {
    ".docx": "a Word document (.docx)",
    ".odt": "an OpenDocument file (.odt)",
    ".epub": "an EPUB book (.epub)",
    ".pages": "a Pages document (.pages)",
}


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()


@contextmanager
def open_text(path: Path | None) -> Iterator[TextIO]:
    """A file of plain UTF-8 text, or standard input for None. What fails in reading becomes one line."""
    name = str(path or "standard input")
    try:
        with open(path or sys.stdin.fileno(), "rb", closefd=path is not None) as file:
            _require_plain_text(name, file.peek())
            with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
                yield text
    except OSError as error:
        raise TypicaError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise TypicaError(f"{name} is not UTF-8 text: save it as UTF-8.") from None


def _require_plain_text(name: str, start: bytes) -> None:
    content = start.removeprefix(codecs.BOM_UTF8).lstrip()
    for signature, kind in _SIGNATURES.items():
        if content.startswith(signature):
            if signature.startswith(b"PK"):
                kind = _ZIPPED_DOCUMENTS.get(Path(name).suffix.lower(), kind)
            raise TypicaError(
                f"{name} is {kind}: export its text as a plain text file (.txt, UTF-8)."
            )


def copy_without_replacing(source: Path, target: Path) -> None:
    """Copies all the files of one folder into another, or none if one fails or its name is taken."""
    target.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for file in sorted(source.iterdir()):
            with (target / file.name).open("xb") as copy:
                undo.callback((target / file.name).unlink)
                copy.write(file.read_bytes())
        undo.pop_all()
