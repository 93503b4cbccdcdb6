import pytest

from typica.errors import TypicaError
from typica.files import copy_without_replacing, read_text

DOCUMENTS = [
    ("novel.rtf", rb"{\rtf1\ansi The ferry\par}", "an RTF document"),
    ("novel.txt", b"\xef\xbb\xbf\n{\\rtf1 The ferry}", "an RTF document"),
    ("novel.DOCX", b"PK\x03\x04\x14\x00\xff", r"a Word document \(\.docx\)"),
    ("novel.odt", b"PK\x03\x04\x14\x00\xff", "an OpenDocument file"),
    ("novel.epub", b"PK\x03\x04\x14\x00\xff", "an EPUB book"),
    ("novel", b"PK\x03\x04\x14\x00\xff", "a ZIP archive"),
    ("novel.doc", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", r"a Word document \(\.doc\)"),
    ("novel.pdf", b"%PDF-1.4\n1 0 obj", "a PDF document"),
]


@pytest.mark.parametrize(("name", "content", "kind"), DOCUMENTS)
def test_a_document_is_refused_by_the_name_of_its_format(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TypicaError, match=f"{name} is {kind}.*plain text"):
        read_text(tmp_path / name)


def test_plain_text_is_read_whatever_its_name(tmp_path):
    (tmp_path / "readme.doc").write_bytes(b"PKs and {\\rtf\r\n")
    assert read_text(tmp_path / "readme.doc") == "PKs and {\\rtf\n"


def test_a_copy_that_meets_a_taken_name_leaves_the_folder_as_it_was(tmp_path):
    source = tmp_path / "source"
    target = tmp_path / "target"
    source.mkdir()
    target.mkdir()
    (source / "a").write_text("new")
    (source / "b").write_text("new")
    (target / "b").write_text("old")
    with pytest.raises(FileExistsError):
        copy_without_replacing(source, target)
    assert {file.name: file.read_text() for file in target.iterdir()} == {"b": "old"}
