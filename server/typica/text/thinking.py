"""Tells where thinking ends and content starts, in a reply that is still growing."""

from typing import Literal, NamedTuple

from typica.text.parsing import ThinkingTags


class Phase(NamedTuple):
    """Says how far a reply has come. It is immutable, so a reply can rewind to it.

    At the "start" it is not yet known whether the reply opens with thinking. The "gap"
    is the whitespace after the closing tag, which is neither thinking nor content.
    """

    name: Literal["start", "thinking", "gap", "content"]
    pending: str = ""  # text that may yet turn out to be a tag


CONTENT = Phase("content")


def first_phase(thinking: ThinkingTags | None) -> Phase:
    """Returns the phase of a reply that has no text yet."""
    if thinking is None:
        return CONTENT
    return Phase("thinking" if thinking.opened_in_prompt else "start")


def next_phase(phase: Phase, text: str, thinking: ThinkingTags) -> tuple[Phase, str]:
    """Returns the phase after more text, and the text that has proved to be content.

    That content is a suffix of the reply, and may begin before `text` does.
    """
    name = phase.name
    text = phase.pending + text
    # One text can pass through several phases, so each case falls through to the next.
    if name == "start":
        stripped = text.lstrip()
        if stripped.startswith(thinking.open):
            name = "thinking"
            text = stripped.removeprefix(thinking.open)
        elif thinking.open.startswith(stripped):
            return Phase("start", pending=text), ""
    if name == "thinking":
        if thinking.close not in text:
            possible_tag = text[-len(thinking.close) :]
            return Phase("thinking", pending=possible_tag), ""
        name = "gap"
        _, _, text = text.partition(thinking.close)
    if name == "gap":
        text = text.lstrip()
        if not text:
            return Phase("gap"), ""
    return CONTENT, text
