"""Splits a streamed reply into thinking, content and tool calls."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

TOOL_CALL_OPEN = "<tool_call>"
TOOL_CALL_CLOSE = "</tool_call>"

# A call usually starts `{"name": "look_up", "arguments": {`. After such a head, its
# arguments can be streamed.
_CALL_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"arguments"\s*:\s*\{'
)

_TextKind = Literal["reasoning_content", "content", "arguments"]
# transformers' response parser reports what it has read as events of this type.
_Event = dict[str, Any]


class ReplyPart(NamedTuple):
    """A piece of a reply that is all of one kind.

    A `call` part starts a tool call, and its text is the tool's name. The `arguments`
    parts that follow belong to that call.
    """

    kind: Literal["reasoning_content", "content", "call", "arguments"]
    text: str


class ThinkingTags(NamedTuple):
    """Holds the tags between which a model writes its thinking."""

    open: str
    close: str
    opened_in_prompt: bool = False  # whether the prompt ends with the opening tag


class ReplyParser(Protocol):
    """Parses one reply as it is streamed.

    What the parts add up to does not depend on how the text is split between calls.
    """

    def feed(self, text: str) -> list[ReplyPart]:
        """Reads more of the reply, and returns the parts that are now certain."""

    def finish(self) -> list[ReplyPart]:
        """Returns the parts that were still held back when the reply ended."""


class _JsonObjectScanner:
    """Finds the end of a JSON object whose opening brace has been read."""

    def __init__(self) -> None:
        self._depth = 1
        self._in_string = False
        self._after_backslash = False

    @property
    def is_closed(self) -> bool:
        return self._depth == 0

    def read(self, character: str) -> None:
        if self._after_backslash:
            self._after_backslash = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._after_backslash = character == "\\"
        elif character == "{":
            self._depth += 1
        elif character == "}":
            self._depth -= 1


class TagParser:
    """Parses thinking at the start of a reply, and tool calls as Hermes and Qwen write:

        <tool_call>{"name": "look_up", "arguments": {"word": "typical"}}</tool_call>

    The parser is a state machine that reads one character at a time, so that no split
    of the text can matter. Each state is a method, which is called when a character has
    been added to the buffer. Whitespace around a tag is dropped.
    """

    def __init__(
        self, thinking: ThinkingTags | None, calls: Literal["none", "first", "anywhere"]
    ) -> None:
        """`calls` says where tool calls may stand: "first" is before any content."""
        self._thinking = thinking
        self._calls = calls
        self._parts: list[ReplyPart] = []
        # The buffer holds the text that has been read but is not yet in a part.
        self._buffer = ""
        self._skips_whitespace = False
        self._arguments_scanner = _JsonObjectScanner()
        self._state: Callable[[], None] = self._at_start
        if thinking and thinking.opened_in_prompt:
            self._enter_after_tag(self._in_thinking)

    def feed(self, text: str) -> list[ReplyPart]:
        """Reads more of the reply, and returns the parts that are now certain."""
        if self._state == self._in_plain_content and not self._skips_whitespace:
            # No tag can follow, so the text need not be read by the character.
            return [ReplyPart("content", text)] if text else []
        for character in text:
            if self._skips_whitespace and character.isspace():
                continue
            self._skips_whitespace = False
            self._buffer += character
            self._state()
        return self._take_parts()

    def finish(self) -> list[ReplyPart]:
        """Returns the parts that were still held back when the reply ended."""
        if self._state == self._in_thinking:
            self._emit("reasoning_content", self._buffer)
        elif self._state == self._in_call:
            self._emit_buffered_call(self._buffer, closing_tag="")
        elif self._state != self._after_arguments:
            self._emit("content", self._buffer)
        return self._take_parts()

    def _at_start(self) -> None:
        """Waits until it is clear whether the reply starts with thinking."""
        text = self._buffer.lstrip()
        if not self._thinking or not self._thinking.open.startswith(text):
            self._reread_in(self._before_answer)
        elif text == self._thinking.open:
            self._enter_after_tag(self._in_thinking)

    def _in_thinking(self) -> None:
        """Emits thinking up to its closing tag."""
        assert self._thinking
        self._emit_before_tag(self._thinking.close, "reasoning_content")
        if self._buffer.endswith(self._thinking.close):
            self._enter_after_tag(self._before_answer)

    def _before_answer(self) -> None:
        """Waits until it is clear whether a tool call or content comes next."""
        if self._calls == "anywhere":
            self._reread_in(self._in_content)
            return
        text = self._buffer.lstrip()
        may_be_call = self._calls == "first" and TOOL_CALL_OPEN.startswith(text)
        if not may_be_call:
            self._reread_in(self._in_plain_content)
        elif text == TOOL_CALL_OPEN:
            self._enter_after_tag(self._in_call)

    def _in_plain_content(self) -> None:
        """Emits the rest as content, even a tag in a constrained answer's strings."""
        self._emit("content", self._buffer)
        self._buffer = ""

    def _in_content(self) -> None:
        """Emits content up to the next tool call."""
        self._emit_before_tag(TOOL_CALL_OPEN, "content")
        if self._buffer.endswith(TOOL_CALL_OPEN):
            self._enter_after_tag(self._in_call)

    def _in_call(self) -> None:
        """Buffers a call until it has shown the usual head, or else until it ends."""
        if self._buffer.endswith("{"):
            head = _CALL_HEAD.fullmatch(self._buffer)
            if head:
                self._start_streamed_call(head["name"])
        elif self._buffer.endswith(TOOL_CALL_CLOSE):
            body = self._buffer.removesuffix(TOOL_CALL_CLOSE)
            self._emit_buffered_call(body, closing_tag=TOOL_CALL_CLOSE)
            self._enter_after_tag(self._before_answer)

    def _in_arguments(self) -> None:
        """Emits a call's arguments up to their closing brace."""
        character = self._buffer
        self._buffer = ""
        self._emit("arguments", character)
        self._arguments_scanner.read(character)
        if self._arguments_scanner.is_closed:
            self._state = self._after_arguments

    def _after_arguments(self) -> None:
        """Drops the rest of a call, up to its closing tag."""
        if self._buffer.endswith(TOOL_CALL_CLOSE):
            self._enter_after_tag(self._before_answer)

    def _enter_after_tag(self, state: Callable[[], None]) -> None:
        """Changes state, and drops the tag just read and the whitespace around it."""
        self._state = state
        self._buffer = ""
        self._skips_whitespace = True

    def _reread_in(self, state: Callable[[], None]) -> None:
        """Changes state, and lets the new state read what is in the buffer."""
        self._state = state
        self._state()

    def _start_streamed_call(self, name: str) -> None:
        self._parts.append(ReplyPart("call", name))
        self._parts.append(ReplyPart("arguments", "{"))
        self._buffer = ""
        self._arguments_scanner = _JsonObjectScanner()
        self._state = self._in_arguments

    def _emit_buffered_call(self, body: str, closing_tag: str) -> None:
        """Emits a call that lacks the usual head, as when its keys are swapped.

        Text that is no call at all becomes content, tags included, so nothing is lost.
        """
        try:
            call = json.loads(body)
            self._parts += _parts_of_call(call)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._emit("content", TOOL_CALL_OPEN + body + closing_tag)

    def _emit_before_tag(self, tag: str, kind: _TextKind) -> None:
        """Emits the buffer, except an end that may be `tag` or whitespace before it."""
        tag_start = max(0, len(self._buffer) - len(tag))
        while not tag.startswith(self._buffer[tag_start:]):
            tag_start += 1
        certain = self._buffer[:tag_start].rstrip()
        self._emit(kind, certain)
        self._buffer = self._buffer[len(certain) :]

    def _emit(self, kind: _TextKind, text: str) -> None:
        """Adds text to the output, as more of the last part if that is of its kind."""
        if self._parts and self._parts[-1].kind == kind:
            last_part = self._parts.pop()
            text = last_part.text + text
        if text:
            self._parts.append(ReplyPart(kind, text))

    def _take_parts(self) -> list[ReplyPart]:
        parts = self._parts
        self._parts = []
        return parts


class TemplateParser:
    """Wraps the parser that transformers builds from a tokenizer's `response_template`.

    That parser fails on a call that is malformed or cut short. From such a call on, the
    reply is passed on as content.
    """

    def __init__(self, parser: Any) -> None:
        self._parser = parser
        self._text_since_last_part = ""
        self._has_failed = False

    def feed(self, text: str) -> list[ReplyPart]:
        """Reads more of the reply, and returns the parts that are now certain."""
        parts = []
        # Fed by the character, the parser fails at the same place under any split.
        for character in text:
            self._text_since_last_part += character
            parts += self._collect_parts(partial(self._parser.feed, character))
        return parts

    def finish(self) -> list[ReplyPart]:
        """Returns the parts that were still held back when the reply ended."""
        return self._collect_parts(self._final_events)

    def _final_events(self) -> list[_Event]:
        _message, events = self._parser.finalize()
        return events

    def _collect_parts(self, get_events: Callable[[], list[_Event]]) -> list[ReplyPart]:
        """Runs one step of the wrapped parser, unless it has failed before."""
        if self._has_failed:
            return self._unparsed_text_as_content()
        parts = []
        try:
            for event in get_events():
                parts += _parts_of_event(event)
        except (ValueError, KeyError, TypeError, AttributeError):
            self._has_failed = True
            return self._unparsed_text_as_content()
        if parts:
            self._text_since_last_part = ""
        return parts

    def _unparsed_text_as_content(self) -> list[ReplyPart]:
        text = self._text_since_last_part
        self._text_since_last_part = ""
        return [ReplyPart("content", text)] if text else []


def _parts_of_event(event: _Event) -> list[ReplyPart]:
    """Converts an event of transformers' response parser into parts."""
    if event["field"] == "tool_calls":
        # A call is reported only once it is whole.
        if event["type"] != "region_close":
            return []
        value = event["value"]
        calls = value if isinstance(value, list) else [value]
        parts = []
        for call in calls:
            parts += _parts_of_call(call.get("function", call))
        return parts

    if event["type"] != "region_chunk":
        return []
    if event["field"] == "content":
        return [ReplyPart("content", event["text"])]
    return [ReplyPart("reasoning_content", event["text"])]


def _parts_of_call(call: dict[str, Any]) -> list[ReplyPart]:
    """Converts a whole tool call, parsed from JSON, into parts."""
    name = str(call["name"])
    arguments = call.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return [ReplyPart("call", name), ReplyPart("arguments", arguments)]
