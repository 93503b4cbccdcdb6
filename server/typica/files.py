"""Reads and writes the files that users name on the command line."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from typica.errors import TypicaError

_ZIP_SIGNATURE = b"PK\x03\x04"
# A signature is the bytes with which the files of a format start. Some of these formats
# are valid UTF-8, so their markup would otherwise pass for the text.
_FORMAT_BY_SIGNATURE = {
    b"{\\rtf": "an RTF document",
    b"%PDF-": "a PDF document",
    b"\xd0\xcf\x11\xe0": "a Word document (.doc) or another Office file",
    _ZIP_SIGNATURE: "a ZIP archive, as .docx, .odt and .epub files are",
    b"\x1f\x8b": "a gzip archive",
}
_ZIP_FORMAT_BY_SUFFIX = {
    ".docx": "a Word document (.docx)",
    ".odt": "an OpenDocument file (.odt)",
    ".epub": "an EPUB book (.epub)",
    ".pages": "a Pages document (.pages)",
}


def read_text(path: Path) -> str:
    """Reads a whole file of plain UTF-8 text, with the checks of `open_text`."""
    with open_text(path) as text:
        return text.read()


@contextmanager
def open_text(path: Path | None) -> Iterator[TextIO]:
    """Opens a file of plain UTF-8 text, or standard input if `path` is None.

    A failure to open or read it becomes a `TypicaError` that names the file.
    """
    name = str(path or "standard input")
    try:
        source = path or sys.stdin.fileno()
        with open(source, "rb", closefd=path is not None) as file:
            _require_plain_text(name, file.peek())
            with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
                yield text
    except OSError as error:
        raise TypicaError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise TypicaError(f"{name} is not UTF-8 text: save it as UTF-8.") from None


def _require_plain_text(name: str, first_bytes: bytes) -> None:
    """Refuses a document or an archive, and says which format it has."""
    content = first_bytes.removeprefix(codecs.BOM_UTF8).lstrip()
    for signature, kind in _FORMAT_BY_SIGNATURE.items():
        if not content.startswith(signature):
            continue
        if signature == _ZIP_SIGNATURE:
            suffix = Path(name).suffix.lower()
            kind = _ZIP_FORMAT_BY_SUFFIX.get(suffix, kind)
        raise TypicaError(
            f"{name} is {kind}: export its text as a plain text file (.txt, UTF-8)."
        )


def copy_without_replacing(source: Path, target: Path) -> None:
    """Copies all the files of one folder into another.

    If a copy fails or its name is taken, the copies made so far are removed.
    """
    target.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for file in sorted(source.iterdir()):
            destination = target / file.name
            with destination.open("xb") as copy:
                undo.callback(destination.unlink)
                copy.write(file.read_bytes())
        # Every copy succeeded, so there is nothing to undo.
        undo.pop_all()
