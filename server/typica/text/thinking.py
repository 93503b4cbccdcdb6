"""Tells where a reply's thinking ends and its content starts, while the reply is still growing."""

from typing import Literal, NamedTuple

from typica.text.parsing import Thinking


class Phase(NamedTuple):
    """A place in the reply. It never changes, so an earlier one can be gone back to."""

    name: Literal["start", "thinking", "gap", "content"]
    pending: str = ""  # text that may yet turn out to be a tag


CONTENT = Phase("content")


def first_phase(thinking: Thinking | None) -> Phase:
    if thinking is None:
        return CONTENT
    return Phase("thinking" if thinking.has_begun else "start")


def next_phase(phase: Phase, text: str, thinking: Thinking) -> tuple[Phase, str]:
    """Also returns what has now turned out to be content, which is an ending of the reply."""
    name = phase.name
    text = phase.pending + text
    if name == "start":
        opening = text.lstrip()
        if opening.startswith(thinking.open):
            name = "thinking"
            text = opening.removeprefix(thinking.open)
        elif thinking.open.startswith(opening):
            return Phase("start", text), ""
    if name == "thinking":
        if thinking.close not in text:
            return Phase("thinking", text[-len(thinking.close) :]), ""
        name = "gap"
        text = text.partition(thinking.close)[2]
    if name == "gap":  # the whitespace after the closing tag belongs to neither
        text = text.lstrip()
        if not text:
            return Phase("gap"), ""
    return CONTENT, text
