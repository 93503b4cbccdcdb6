import textwrap

import pytest

from tests.lab.writing import PARAGRAPHS, STORY
from typica.errors import TypicaError
from typica.lab.prose import read_prose, reflow


def wrapped(width, between="\n\n", **options):
    return between.join(
        textwrap.fill(paragraph, width, **options) for paragraph in PARAGRAPHS
    )


AS_PEOPLE_SAVE_IT = {
    "as it is": STORY,
    "bom": "\ufeff" + STORY,
    "no blank lines": "\n".join(PARAGRAPHS),
    "many blank lines": "\n" + "\n \n\n".join(PARAGRAPHS) + "\n\n",
    "two spaces after a stop": STORY.replace(". ", ".  "),
    "wrapped at 60": wrapped(60),
    "wrapped at 100": wrapped(100),
    "wrapped, crlf": wrapped(72).replace("\n", "\r\n"),
    "wrapped, indented": wrapped(72, between="\n", initial_indent="\t"),
    "wrapped, with a margin": textwrap.indent(wrapped(72), "    "),
}


@pytest.mark.parametrize("layout", AS_PEOPLE_SAVE_IT)
def test_the_layout_does_not_change_the_text(layout, tmp_path):
    file = tmp_path / "story.txt"
    file.write_bytes(AS_PEOPLE_SAVE_IT[layout].encode())
    prose = read_prose(file)
    assert prose.text == STORY
    assert bool(prose.joined_lines) == layout.startswith("wrapped")


def test_verbatim_keeps_the_lines(tmp_path):
    file = tmp_path / "story.txt"
    file.write_text(wrapped(72))
    assert read_prose(file, verbatim=True) == (wrapped(72), 0)


def test_accents_are_composed():
    assert reflow("cafe\u0301").text == "caf\u00e9"


def test_short_lines_are_not_joined():
    assert (
        reflow("The river rose\nand took the lane").text
        == "The river rose\n\nand took the lane"
    )


def test_wide_characters_are_joined_with_no_space():
    line = "渡し守は毎朝川へ下りて舟の水を汲み出した。" * 2
    assert reflow(f"{line}\n{line}").text == line * 2


@pytest.mark.parametrize(
    ("name", "text", "markup"),
    [
        ("story.HTM", "<p>The ferry</p>", "HTML"),
        ("story.txt", "\n<!DOCTYPE html><p>The ferry</p>", "HTML"),
        ("story.doc", "<html><p>The ferry</p>", "HTML"),
        ("story.fodt", '<?xml version="1.0"?><p>The ferry</p>', "XML"),
        ("story.tex", r"\chapter{The ferry}", "LaTeX"),
    ],
)
def test_markup_is_scored_only_when_asked_for(tmp_path, name, text, markup):
    (tmp_path / name).write_text(text)
    with pytest.raises(TypicaError, match=f"{name} is {markup}"):
        read_prose(tmp_path / name)
    assert read_prose(tmp_path / name, verbatim=True).text == text


def test_utf_16_with_no_byte_order_mark_is_refused(tmp_path):
    (tmp_path / "story.txt").write_text("The ferry", encoding="utf-16-le")
    with pytest.raises(TypicaError, match="not UTF-8"):
        read_prose(tmp_path / "story.txt")
